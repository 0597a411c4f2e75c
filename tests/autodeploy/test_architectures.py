"""A part of the sweep: one or two for each mechanism. The slow lane has all of it."""

import re

import pytest

from tests.autodeploy.sweep import PAGE, TOLERANCE, largest_error, serve, try_architecture
from tests.autodeploy.toys import ARCHITECTURES, save_toy

EXPECTED = {
    "gpt2": "paged",  # transposed matrices, learned positions
    "gemma2": "paged",  # a cap on scores, alternating windows
    "gpt_oss": "paged",  # sinks, transposed experts
    "deepseek_v3": "paged",  # keys wider than values
    "gemma4_text": "paged",  # layers of two shapes
    "phimoe": "paged",
    "llama4_text": "own cache",  # chunked attention
    "bloom": "own cache",
    "bart": "own cache",  # runs paged without an error, but counts positions itself
    "falcon_mamba": "own cache",  # a token at a time, and norms whose weights are dummies
    "qwen3_next": "own cache",
    "openai-gpt": "own cache",  # has no cache
    "xlnet": "refused",
}


@pytest.mark.parametrize("model_type", EXPECTED)
def test_each_mechanism(model_type):
    result = try_architecture(model_type)
    assert result.outcome == EXPECTED[model_type], result


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_every_fourth_that_the_page_lists_is_served():
    """The sweep that writes the page runs them all."""
    served = re.findall(r"`([\w-]+)`", PAGE.read_text().partition("## Refused")[0].partition("## ")[2])
    served = [name for name in served if name in ARCHITECTURES]
    assert len(served) > 170
    results = {name: try_architecture(name) for name in served[::4]}
    assert {name: each for name, each in results.items() if each.outcome not in ("paged", "own cache")} == {}


@pytest.mark.parametrize(
    ("model_type", "changes", "path"),
    [
        ("gemma2", {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}, "paged"),
        ("phi3", {"sliding_window": 48}, "paged"),
        ("llama4_text", {"attention_chunk_size": 256, "floor_scale": 48}, "a cache for each"),
        ("llama4_text", {"attention_chunk_size": 256}, "paged"),
    ],
)
def test_a_tight_cap_and_what_starts_beyond_the_self_check(model_type, changes, path, tmp_path):
    truth = save_toy(model_type, tmp_path, **changes)
    with serve(tmp_path) as llm:
        assert f"with {path}" in llm._service.info.summary
        assert largest_error(llm, truth) < TOLERANCE
