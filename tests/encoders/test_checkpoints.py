"""Toy encoders of awkward sizes, with each kind of pooling file."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tailrace import LLM, CheckpointError, DeviceError, EngineError
from tailrace.checkpoint import Checkpoint, ModelConfig
from tailrace.config import LlmArgs
from tailrace.models import resolve_target
from tailrace.ops.cpu import instruction_sets
from tests.support.models import EMBEDDER
from tests.support.toy import edit_config

SHAPE = {"hidden_size": 42, "intermediate_size": 50, "num_attention_heads": 3, "num_hidden_layers": 2}
TEXTS = ["A Short One", "", "more words than one span of attention holds " * 40]


def save(folder, kind="BertModel", poisoned=False, **config):
    torch.manual_seed(0)
    model = getattr(transformers, kind)(transformers.BertConfig(**SHAPE, initializer_range=0.2, **config))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(mean=float("Norm.weight" in name), std=0.3)
    if poisoned:
        model.embeddings.word_embeddings.weight.data[7] = torch.nan
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(EMBEDDER, do_lower_case=False).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def toy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "toy")


def describe(folder, pooling, *more, path="1_Pooling", **files):
    modules = [("", "Transformer"), (path, "Pooling"), *((kind, kind) for kind in more)]
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules)
    ]
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules": listed,
        "1_Pooling/config": {"embedding_dimension": 42, **pooling},
        **files,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def check(folder, tolerance=3e-5):
    with LLM(folder) as llm:
        truth = SentenceTransformer(str(folder)).encode(TEXTS)
        np.testing.assert_allclose(llm.embed(TEXTS), truth, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("isa", instruction_sets())
def test_without_pooling_files(original, isa, monkeypatch):
    monkeypatch.setenv("TAILRACE_ISA", isa)
    check(original)


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode": "cls"},
        {"pooling_mode": ["lasttoken", "weightedmean", "cls"]},
        {
            "pooling_mode_mean_sqrt_len_tokens": True,
            "pooling_mode_max_tokens": True,
            "pooling_mode_mean_tokens": False,
        },
    ],
)
def test_pooling(toy, pooling):
    check(describe(toy, pooling, "Normalize"))


def test_lower_case_and_a_default_prompt(toy):
    library = {"prompts": {"query": "Query: "}, "default_prompt_name": "query", "__version__": {}}
    check(
        describe(toy, {}, sentence_bert_config={"do_lower_case": True}, config_sentence_transformers=library)
    )


def test_lower_case_spares_special_tokens_and_has_no_final_sigma(toy):
    texts = ["One [SEP] Two", "ΟΔΟΣ ΟΔΟΣ"]
    with LLM(describe(toy, {}, sentence_bert_config={"do_lower_case": True})) as llm:
        truth = SentenceTransformer(str(toy)).encode(texts)
        np.testing.assert_allclose(llm.embed(texts), truth, atol=3e-5, rtol=3e-5)


def test_files_as_the_library_saves_them_with_fewer_dimensions(toy, tmp_path):
    describe(toy, {}, "Normalize")
    SentenceTransformer(str(toy), truncate_dim=10).save(str(tmp_path / "saved"), create_model_card=False)
    check(tmp_path / "saved")
    assert Checkpoint.open(str(tmp_path / "saved")).pooling.dimensions == 10


def test_an_older_name_for_the_encoders_file_and_its_tokenizer_arguments(toy):
    encoder = {"do_lower_case": True, "max_seq_length": 9, "tokenizer_args": {"model_max_length": 400}}
    (toy / "Dropout").mkdir()
    (toy / "Dropout/config.json").write_text('{"dropout": 0.5}')
    check(describe(toy, {}, "Dropout", "Normalize", sentence_roberta_config=encoder))


def test_files_saved_for_another_kind_of_model_are_passed_over(toy):
    library = {"model_type": "CrossEncoder"}
    check(describe(toy, {"pooling_mode": "cls"}, "Normalize", config_sentence_transformers=library))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules", [{"path": "", "type": "custom_st.Transformer"}], "custom_st.Transformer"),
        ("sentence_bert_config", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("sentence_bert_config", {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs"),
        ("sentence_bert_config", {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        ("sentence_bert_config", {"config_args": {"num_hidden_layers": 1}}, "config_args.*num_hidden_layers"),
        ("sentence_bert_config", {"processor_kwargs": {"do_lower_case": False}}, "do_lower_case"),
        ("sentence_bert_config", {"model_kwargs": {"variant": "fp16"}}, "variant"),
        ("config_sentence_transformers", {"default_prompt_name": "lost"}, "'lost' is not among"),
        ("config_sentence_transformers", {"truncate_dim": 0}, "truncate_dim"),
        ("1_Pooling/config", {"pooling_mode_median_tokens": True}, "median"),
        ("Normalize/config", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_a_setting_that_would_change_the_vectors_is_refused(toy, name, content, message):
    (toy / "Normalize").mkdir()
    with pytest.raises(CheckpointError, match=message):
        LLM(describe(toy, {}, "Normalize", **{name: content}))


def test_a_reranker_as_the_library_saves_it(tmp_path):
    save(tmp_path / "plain", "BertForSequenceClassification", num_labels=1)
    model = CrossEncoder(str(tmp_path / "plain"), activation_fn=torch.nn.Identity())
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved") as llm:
        np.testing.assert_allclose(llm.score("why", TEXTS[:1]), model.predict([("why", TEXTS[0])]), atol=1e-5)


def test_a_rerankers_score_has_a_sigmoid_by_default(tmp_path):
    save(tmp_path, "BertForSequenceClassification", num_labels=1)
    truth = CrossEncoder(str(tmp_path)).predict([("why", TEXTS[0]), ("why", TEXTS[2])])
    with LLM(tmp_path, engine_process=True) as llm:
        np.testing.assert_allclose(llm.score("why", TEXTS[::2]), truth, atol=1e-5)


def test_what_is_not_implemented_is_refused(toy, tmp_path):
    for number, (change, message) in enumerate(
        [
            (lambda folder: describe(folder, {}, "Dense"), "Dense"),
            (lambda folder: describe(folder, {"pooling_mode": "median"}), "median"),
            (lambda folder: describe(folder, {}, path="../toy"), "not a file inside"),
            (lambda folder: describe(folder, {}, path="lost"), "lost/config.json is missing"),
            (lambda folder: describe(folder, {}, modules={}), "not a list of modules"),
            (lambda folder: edit_config(folder, position_embedding_type="relative_key"), "relative_key"),
            (lambda folder: edit_config(folder, architectures=["BertForSequenceClassification"]), "2 labels"),
        ]
    ):
        with pytest.raises(CheckpointError, match=message):
            LLM(change(shutil.copytree(toy, tmp_path / str(number))))
    with pytest.raises(DeviceError, match="only on the CPU"):
        resolve_target(ModelConfig.read(toy / "config.json"), LlmArgs(model="toy"), (9, 0))


def test_an_output_that_is_not_finite_fails_only_its_own_call(tmp_path):
    with LLM(save(tmp_path, poisoned=True)) as llm:
        before = llm.embed([1, 2, 3])
        with pytest.raises(EngineError, match="not finite"):
            llm.embed([7] * 20)
        assert np.array_equal(llm.embed([1, 2, 3]), before)
