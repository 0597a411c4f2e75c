"""Every file and key that transformers, PEFT and sentence-transformers act on when they load a folder.

Each is classed here as read, refused, or without effect on a result. A test fails when an installed library
has one that is not classed: find out what it does, and add it here and to the table in docs/checkpoints.md.
"""

import dataclasses
import inspect
import json
import re
import shutil
from importlib.metadata import version

import numpy as np
import peft
import pytest
import sentence_transformers
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers.sentence_transformer import modules

from tailrace import LLM, CheckpointError
from tailrace.checkpoint import (
    Checkpoint,
    GenerationDefaults,
    ModelConfig,
    Settings,
    lora,
    model_config,
    pooling,
)
from tailrace.checkpoint.model_config import TRANSFORMERS_VERSION
from tailrace.config import LlmArgs
from tailrace.models import NoTarget, registered_routes, resolve_target
from tailrace.models.checks import require_own_class
from tailrace.models.registry import has_callers_route
from tests.checkpoint.mock_hub import REPO
from tests.support.adapters import write_adapter
from tests.support.toy import edit_config, save_toy


def names(text):
    return set(text.split())


def quoted(pattern, *functions):
    return {name for each in functions for name in re.findall(pattern, inspect.getsource(each))}


def test_every_file_name_of_transformers_is_classed():
    read = names(
        """config.json generation_config.json model.safetensors model.safetensors.index.json
        adapter_config.json adapter_model.safetensors chat_template.jinja additional_chat_templates"""
    )
    left_to_transformers = names(
        """pytorch_model.bin pytorch_model.bin.index.json adapter_model.bin chat_template.json
        preprocessor_config.json processor_config.json"""
    )
    without_effect = names(
        "video_preprocessor_config.json audio_tokenizer_config.json modelcard.json transformers_modules"
    )
    found = {
        value
        for name, value in vars(transformers.utils).items()
        if name.endswith(("_NAME", "_FILE", "_DIR")) and isinstance(value, str)
    }
    assert found - read - left_to_transformers - without_effect == set()
    assert len(found) > 15


def test_every_key_that_all_configs_share_is_classed():
    """A family's own keys are its route's to check."""
    read = names("architectures id2label is_encoder_decoder transformers_weights configuration_files")
    read |= names("quantization_config model_type")
    without_effect = names(
        """transformers_version output_hidden_states return_dict dtype chunk_size_feed_forward label2id
        problem_type fusion_config"""
    )
    found = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    found |= quoted(
        r'(?:getattr\(config, |config_dict\[)"(\w+)"',
        transformers.PreTrainedModel.from_pretrained,
        transformers.PreTrainedModel.get_init_context,
        transformers.PreTrainedConfig.get_config_dict,
        transformers.PreTrainedConfig._get_config_dict,
        transformers.quantizers.auto.get_hf_quantizer,
    )
    assert found == read | without_effect
    assert version("transformers").startswith("{}.{}.".format(*TRANSFORMERS_VERSION))


def test_every_generation_key_is_classed():
    read = names(
        """eos_token_id suppress_tokens bad_words_ids do_sample temperature top_k top_p min_p
        repetition_penalty max_new_tokens min_new_tokens"""
    )
    refused = {"begin_suppress_tokens", "sequence_bias", *model_config._NOT_IMPLEMENTED}
    only_with_num_beams = names(
        "early_stopping length_penalty diversity_penalty renormalize_logits low_memory"
    )
    speed_or_bookkeeping = names(
        """max_length use_cache cache_implementation cache_config max_cache_len prefill_chunk_size
        compile_config disable_compile continuous_batching_config remove_invalid_values
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        pad_token_id bos_token_id decoder_start_token_id transformers_version _from_model_config"""
    )
    speculation = names(
        """use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
        assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
        assistant_lookbehind target_lookbehind assistant_ensemble_weight"""
    )
    accepted = only_with_num_beams | speed_or_bookkeeping | speculation
    assert set(transformers.GenerationConfig().to_dict()) == read | refused | accepted
    assert (
        GenerationDefaults.parse(Settings(dict.fromkeys(accepted, 7)), Settings({})) == GenerationDefaults()
    )


def test_every_lora_key_is_classed():
    defaults = json.loads(json.dumps(peft.LoraConfig().to_dict()))
    lora.LoraSettings(Settings(defaults))
    refused = defaults.keys() - lora._READ - lora._WITHOUT_EFFECT
    assert refused - lora._VARIANTS.keys() == names(
        """megatron_config layer_replication use_qalora use_bdlora velora_config monteclora_config
        kasa_config arrow_config"""
    )
    for key in refused:
        with pytest.raises(CheckpointError, match=key):
            lora.LoraSettings(Settings(defaults | {key: [1]}))


def test_every_key_of_sentence_transformers_is_classed():
    def parameters(kind):
        return set(inspect.signature(kind.__init__).parameters) - {"self", "model_name_or_path"}

    only_usual = names(
        """transformer_task modality_config module_output_name processing_kwargs query_expansion
        tokenizer_name_or_path"""
    )
    loaders = {present for _, present in pooling._LOADER_ARGUMENTS}
    assert parameters(modules.Transformer) == pooling._ENCODER_KEYS | loaders | only_usual
    assert parameters(modules.Pooling) <= pooling._POOLING_KEYS
    assert parameters(modules.Normalize) == {"module_input_name", "module_output_name"}
    assert quoted(r'"(sentence_[\w-]+\.json)"', modules.Transformer.load_config) == set(
        pooling._ENCODER_FILES
    )

    embedder, reranker = sentence_transformers.SentenceTransformer, sentence_transformers.CrossEncoder
    readers = [kind._parse_model_config for kind in (embedder, reranker, embedder.__base__)]
    found = quoted(
        r'config(?:\.get\(|\[)"(\w+)"', *readers, embedder._load_config_modules, embedder._get_model_type
    )
    read = names("prompts default_prompt_name truncate_dim activation_fn model_type path type")
    assert found == read | names(
        "similarity_fn_name keep_in_fp32_modules requirements __version__ name kwargs"
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_toy(tmp_path_factory.mktemp("audit"))


@pytest.fixture
def toy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "toy")


def publish(hub, folder):
    hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})


@pytest.mark.parametrize("entry", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_transformers_weights_names_the_weights(toy, empty_hub, entry):
    tensors = {name: each + 1 for name, each in load_file(toy / "model.safetensors").items()}
    save_file(tensors, toy / "tuned.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "tuned.safetensors")}
    (toy / "tuned.safetensors.index.json").write_text(json.dumps(index))
    publish(empty_hub, edit_config(toy, transformers_weights=entry))
    truth = transformers.AutoModelForCausalLM.from_pretrained(toy).model.norm.weight.detach().numpy()
    assert np.array_equal(truth, tensors["model.norm.weight"])
    for name in str(toy), REPO:
        assert np.array_equal(Checkpoint.open(name).tensors()["model.norm.weight"].read(), truth)
    assert "model.safetensors" not in empty_hub.downloads()


@pytest.mark.parametrize("versions", [["4.0.0"], ["99.0"], ["4.0.0", "5.1", "6.0"], ["5.3", "5.100"]])
def test_configuration_files_choose_the_config(toy, empty_hub, versions):
    config = json.loads((toy / "config.json").read_text())
    for number, each in enumerate(versions, 1):
        (toy / f"config.{each}.json").write_text(json.dumps(config | {"rms_norm_eps": number / 10}))
    publish(empty_hub, edit_config(toy, configuration_files=[f"config.{each}.json" for each in versions]))
    truth = transformers.AutoConfig.from_pretrained(toy).rms_norm_eps
    assert [Checkpoint.open(name).config["rms_norm_eps"] for name in (str(toy), REPO)] == [truth, truth]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transformers_weights": "../model.safetensors"}, "not a file inside"),
        ({"transformers_weights": "adapter_model.bin"}, "must name safetensors"),
        ({"transformers_weights": "lost.safetensors"}, "lost.safetensors is missing"),
        ({"configuration_files": ["config.4.json"]}, "config.4.json is missing"),
        ({"text_config": {"quantization_config": {"quant_method": "bitsandbytes"}}}, "bitsandbytes"),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused(toy, changes, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(edit_config(toy, **changes))).tensors()


def test_training_shards_are_not_passed_over(toy):
    (toy / "shard-00001-model-00001-of-00001.safetensors").touch()
    assert transformers.modeling_utils.get_distributed_checkpoint_dir(toy, "", None, None)
    with pytest.raises(CheckpointError, match="distributed training checkpoint"):
        Checkpoint.open(str(toy)).tensors()


def test_a_repository_with_weights_and_an_adapter_is_refused_before_they_are_downloaded(toy, empty_hub):
    publish(empty_hub, write_adapter(toy, toy, base_model_name_or_path="owner/base"))
    with pytest.raises(CheckpointError, match=rf"'owner/base', with lora_config\.lora_dir={REPO}"):
        Checkpoint.open(REPO)
    assert not any(name.endswith(".safetensors") for name in empty_hub.downloads())


def test_a_cache_without_a_list_of_files_does_not_hide_an_adapter(toy, empty_hub, tmp_path):
    from tailrace.checkpoint.hub import _SMALL_FILES

    cache, plain = tmp_path / "cache/models--owner--model", shutil.copytree(toy, tmp_path / "plain")
    publish(empty_hub, write_adapter(toy, toy))
    commit = empty_hub.refs["main"]
    shutil.copytree(plain, cache / "snapshots" / commit)
    (absent := cache / ".no_exist" / commit).mkdir(parents=True)
    for name in {*_SMALL_FILES, "vocab.json", "merges.txt"} - empty_hub.commits[commit].keys():
        (absent / name).touch()
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    with pytest.raises(CheckpointError, match="both full weights and an adapter"):
        Checkpoint.open(REPO)


def test_a_custom_decoding_loop_counts_only_where_transformers_would_run_it(toy):
    (toy / "custom_generate").mkdir()
    (toy / "custom_generate/generate.py").touch()
    with pytest.raises(CheckpointError, match="custom_generate"):
        LLM(toy, skip_tokenizer_init=True, trust_remote_code=True, generation_config="auto")
    Checkpoint.open(str(toy)).check_options(LlmArgs(model="toy"))


def test_every_route_takes_the_model_type_that_transformers_gives_its_class():
    renamed = {"KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration"}
    for name in registered_routes():
        if not has_callers_route(name):
            model_type = getattr(transformers, renamed.get(name, name)).config_class.model_type
            require_own_class(
                ModelConfig({"architectures": [name], "model_type": model_type}), LlmArgs(model="x")
            )


def test_a_native_target_declines_what_transformers_would_build_from_another_class(toy):
    config, args = ModelConfig.read(toy / "config.json"), LlmArgs(model="toy", trust_remote_code=True)
    with pytest.raises(NoTarget, match="model_type, 'granite'"):
        resolve_target(config.overridden(model_type="granite"), args)
    custom = config.overridden(auto_map={"AutoModelForCausalLM": "modeling.LoopedLlama"})
    with pytest.raises(NoTarget, match="LoopedLlama"):
        resolve_target(custom, args)
    llama = resolve_target(config, args)
    assert resolve_target(custom, LlmArgs(model="toy")) is llama
    copied = config.overridden(
        model_type="own", auto_map={"AutoModelForCausalLM": "modeling.LlamaForCausalLM"}
    )
    assert resolve_target(copied, args) is llama
