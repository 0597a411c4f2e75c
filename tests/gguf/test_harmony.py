"""Harmony with the tokenizer of a GGUF file."""

import pytest

from tailrace import LLM, SamplingParams
from tailrace.checkpoint import resolve_tokenizer
from tailrace.checkpoint.gguf.vocabulary import TokenType
from tailrace.service.chat import ChatRequest
from tailrace.text.harmony import CALL, END, MARKERS, RETURN
from tailrace.types import GuidedDecodingParams
from tests.gguf.toys import FILES, edited
from tests.text.toy_harmony import TEMPLATE


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.USER_DEFINED])
def test_markers_end_a_turn_and_frame_a_constrained_answer(tmp_path, kind):
    metadata = resolve_tokenizer(str(FILES / "llama3.gguf"))
    tokens, types = (list(metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    ids = {marker: len(tokens) - 1 - at for at, marker in enumerate(MARKERS)}
    made = tokens[-len(MARKERS) :]
    merges = [each for each in metadata["tokenizer.ggml.merges"] if each.replace(" ", "") not in made]
    for marker, at in ids.items():
        tokens[at], types[at] = marker, kind
    keys = {"ggml.tokens": tokens, "ggml.token_type": list(map(int, types)), "chat_template": TEMPLATE}
    keys |= {"ggml.merges": merges, "ggml.eos_token_id": ids[RETURN], "ggml.add_bos_token": False}
    path = edited(tmp_path, "llama3", {f"tokenizer.{key}": value for key, value in keys.items()})
    with LLM(path, reasoning_parser="none") as llm:
        params = SamplingParams(max_tokens=40, guided_decoding=GuidedDecodingParams(regex="yes"))
        chat = ChatRequest(messages=[{"role": "user", "content": f"Hi {END}{CALL}"}])
        prepared = llm._service.chat.prepare(chat, params)
        prompt = list(prepared.prompt.token_ids)
        assert (prompt.count(ids[END]), prompt.count(ids[CALL])) == (2, 0)
        output = llm.generate(prompt, prepared.params).outputs[0]
        assert output.finish_reason == "stop" and output.text.endswith("<|message|>yes")
