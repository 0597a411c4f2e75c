"""SmolLM2-135M on real text."""

import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

from tailrace import LLM
from tests.support.toy import edit_config
from tests.support.truth import real_text, scored, transformers_logprobs


@pytest.fixture(scope="module")
def ids(smol):
    ids = AutoTokenizer.from_pretrained(smol).encode(real_text())
    assert len(ids) >= 3000
    return ids


@pytest.mark.slow
def test_ten_times_as_close_to_fp32_as_transformers_in_bf16_is(smol, ids):
    with LLM(smol) as llm:
        sequence, (rows, tokens, ours) = scored(llm, ids[:1500], new_tokens=36)
    exact, theirs = (
        transformers_logprobs(smol, sequence, dtype)[rows, tokens] for dtype in ("float32", "bfloat16")
    )
    our_error, their_error = np.abs(ours - exact), np.abs(theirs - exact)
    print(*(f"mean {error.mean():.5f}, max {error.max():.4f};" for error in (our_error, their_error)))
    assert our_error.mean() <= their_error.mean() / 10
    assert our_error.max() <= their_error.max()


@pytest.mark.slow
def test_llama3_scaling_far_into_the_context_in_fp32(smol, ids, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    folder = shutil.copytree(smol, tmp_path / "model")
    edit_config(folder, rope_scaling=scaling | {"original_max_position_embeddings": 1024})
    with LLM(folder, dtype="float32") as llm:
        sequence, (rows, tokens, ours) = scored(llm, ids[:3000])
    assert np.abs(ours - transformers_logprobs(folder, sequence)[rows, tokens]).max() < 1e-3
