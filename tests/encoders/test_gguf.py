"""GGUF files that llama.cpp's converter made. See `make_gguf.py`."""

import json

import numpy as np
import pytest

from tailrace import LLM, InvalidRequestError
from tailrace.checkpoint import Checkpoint, Settings
from tailrace.checkpoint.source import open_source
from tailrace.text.gguf_pipeline import load_gguf_pipeline
from tests.encoders import toys
from tests.encoders.make_gguf import FILES, RESULTS, TOYS
from tests.encoders.toys import QUERY, TEXTS


@pytest.mark.parametrize("name", TOYS)
def test_against_llama_server(name):
    with LLM(FILES / f"{name}.gguf") as llm:
        ours = llm.score(QUERY, TEXTS) if "reranker" in name else llm.embed(TEXTS)
    np.testing.assert_allclose(ours, json.loads(RESULTS.read_text())[name], atol=1e-3)


def test_xlm_robertas_unknown_token_is_found_by_its_type():
    """The converter writes no id for it if tokenizer_config.json names none, as in xlm-roberta-base."""
    metadata = dict(Checkpoint(open_source(str(FILES / "xlm-roberta.gguf"), None)).tokenizer_origin)
    del metadata["tokenizer.ggml.unknown_token_id"]
    pipeline, _ = load_gguf_pipeline(Settings(metadata, "toy"))
    assert pipeline.backend.encode("北").ids == [0, 4, 3, 2]


def test_the_files_beside_a_gguf_file_are_not_its_own(tmp_path):
    (tmp_path / "bert.gguf").symlink_to(FILES / "bert.gguf")
    toys.with_pooling(tmp_path, "max_tokens")
    with LLM(tmp_path / "bert.gguf") as beside, LLM(FILES / "bert.gguf") as alone:
        assert np.array_equal(beside.embed(TEXTS), alone.embed(TEXTS))


def test_a_rerank_template_has_no_instruction_and_leaves_braces_in_a_query_alone():
    with LLM(FILES / "qwen3-reranker.gguf") as llm:
        assert llm.score("{document}", ["no"]) != llm.score("no", ["no"])
        with pytest.raises(InvalidRequestError, match="instruction"):
            llm.score(QUERY, TEXTS, instruction="Be strict")
