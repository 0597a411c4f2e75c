"""Images on native targets: towers whose processors need torchvision, ranks, the GPU, and faults."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tailrace import LLM, EngineError, InvalidRequestError, SamplingParams
from tailrace.service.images import reader
from tests.cuda import interpreter
from tests.images.pictures import picture, user
from tests.images.test_families import GREEDY, LONG, check
from tests.images.truth import TOLERANCE
from tests.support.native import require_native_targets  # noqa: F401
from tests.support.ranks import forked_ranks, split

CHAT = [user("Is", picture(1, 96, 128), " like ", picture(2, 64, 64), LONG)]


def mistral3_inputs(token):
    """Three rows of two tokens, each row with another token after it."""
    pixels = np.random.default_rng(0).normal(size=(1, 3, 84, 56)).astype(np.float32)
    return [token, token, 7] * 3, {"pixel_values": pixels, "image_sizes": np.array([[84, 56]])}


def kimi_inputs(token):
    """A grid as Qwen's, but its model has no M-RoPE."""
    pixels = np.random.default_rng(0).normal(size=(24, 3, 14, 14)).astype(np.float32)
    return [token] * 6, {"pixel_values": pixels, "image_grid_thw": np.array([[1, 4, 6]])}


@pytest.mark.parametrize(("family", "inputs_of"), [("mistral3", mistral3_inputs), ("kimi_k25", kimi_inputs)])
def test_a_tower_on_its_processors_kind_of_inputs(toy, monkeypatch, family, inputs_of):
    model = transformers.AutoModelForImageTextToText.from_pretrained(toy(family))
    placeholders, inputs = inputs_of(model.config.image_token_id)

    class Processor:
        placeholder = ""

        def __init__(self, *_):
            self.example = lambda: (placeholders, inputs)
            self.expand = lambda _: ("", placeholders, inputs)
            self.expected_tokens = lambda *_: 0

    monkeypatch.setattr(reader, "Processor", Processor)
    ids = [*range(20, 60), *placeholders, *range(60, 80)]
    with LLM(toy(family), dtype="float32", modeling_v2="require", max_num_tokens=43) as llm:
        request = {"prompt_token_ids": ids, "multi_modal_data": {"image": [picture(0)]}}
        (output,) = llm.generate(request, SamplingParams(max_tokens=1, prompt_logprobs=0)).outputs
    with torch.inference_mode():
        logits = model(
            torch.tensor([ids]), **{name: torch.tensor(each) for name, each in inputs.items()}
        ).logits
    ours = [
        entries[token].logprob for token, entries in zip(ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    assert ours == pytest.approx(logits[0].log_softmax(-1)[range(len(ours)), ids[1:]].tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_same_bits_in_a_crowd_and_at_any_chunk_size(toy, family):
    def answers(llm, chats):
        return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in llm.chat(chats, GREEDY)]

    chats = [CHAT, [user(LONG)], [user(LONG, picture(1, 96, 128), "?")]]
    with LLM(toy(family), device="cpu", kv_cache_config={"enable_block_reuse": False}) as llm:
        alone = [answers(llm, [chat])[0] for chat in chats]
    with LLM(toy(family), device="cpu", max_num_tokens=37) as llm:
        assert answers(llm, chats) == alone
        assert answers(llm, chats) == alone  # Now from the prefix cache.


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_autodeploy_gives_the_same_answer(toy, truth_of, family):
    with LLM(toy(family), dtype="float32", backend="autodeploy", max_num_tokens=40) as llm:
        check(llm.chat(CHAT, GREEDY), truth_of(toy(family)), CHAT)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("gemma3", "tp2"), ("qwen3_vl_moe", "pp2")])
def test_a_split_model(toy, truth_of, family, layout):
    with forked_ranks(), split(toy(family), layout, dtype="float32", skip_tokenizer_init=False) as llm:
        check(llm.chat(CHAT, GREEDY), truth_of(toy(family)), CHAT)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_on_the_gpu(toy, truth_of, family):
    interpreter.install()
    options = {"max_num_tokens": 48, "max_batch_size": 2, "kv_cache_config": {"max_tokens": 256}}
    messages = [user(picture(1, 64, 96))]
    with LLM(toy(family), device="cuda", modeling_v2="require", engine_process=False, **options) as llm:
        check(llm.chat(messages, GREEDY), truth_of(toy(family)), messages)


def test_a_damaged_tower_or_processor_fails_only_images(toy, tmp_path, caplog):
    folder = shutil.copytree(toy("gemma3"), tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    del tensors["multi_modal_projector.mm_input_projection_weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = (path := folder / "preprocessor_config.json").read_text()
    path.write_text("{")
    with LLM(folder, device="cpu", modeling_v2="require") as llm:
        with pytest.raises(InvalidRequestError, match=r"processor does not load.*preprocessor_config\.json"):
            llm.chat(CHAT, GREEDY)
        path.write_text(settings)
        with pytest.raises(EngineError):
            llm.chat(CHAT, GREEDY)
        assert "mm_input_projection_weight" in caplog.text
        assert llm.generate(LONG, GREEDY).outputs[0].length == GREEDY.max_tokens
