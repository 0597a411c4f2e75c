"""Split models on the CUDA path: over NCCL where there are two GPUs, or interpreted over gloo."""

import pytest
import torch

from tailrace import DeviceError
from tests.cuda.harness import HALF, ON_CARD
from tests.cuda.test_engine import HALF_ERROR, engine, errors
from tests.cuda.test_families import SMALL, small
from tests.support.ranks import forked_ranks, layout
from tests.support.toy import save_toy

pytestmark = pytest.mark.slow
HAS_ONE_CARD = ON_CARD and torch.cuda.device_count() == 1


@pytest.fixture(scope="module", autouse=True)
def _forked():
    if ON_CARD:  # A rank must choose its GPU before anything starts CUDA.
        yield
        return
    with forked_ranks("tailrace.backends.cuda", "tests.cuda.conftest"):
        yield


@pytest.mark.skipif(HAS_ONE_CARD, reason="NCCL takes one rank for each GPU")
@pytest.mark.parametrize(
    ("family", "text", "config"),
    [
        ("phi3", "tp2", {"tie_word_embeddings": True}),
        ("gpt_oss", "pp2", {}),
        ("minimax_m2", "tp2", {}),
        *[("deepseek_v3", "tp2", {})] * ON_CARD,  # The interpreter takes long over it.
    ],
    ids=str,
)
def test_float32_matches_transformers(tmp_path, family, text, config):
    folder = small(tmp_path, family, **config)
    assert errors(folder, length=6, max_num_tokens=4, **layout(text)).max() < 1e-4


@pytest.mark.skipif(HAS_ONE_CARD, reason="NCCL takes one rank for each GPU")
def test_experts_of_each_ranks_own_match_transformers_in_16_bits(tmp_path):
    folder = small(tmp_path, "qwen3_moe", dtype=HALF)
    assert errors(folder, length=6, max_num_tokens=4, **layout("tp2 ep2")).mean() < HALF_ERROR


@pytest.mark.skipif(not HAS_ONE_CARD, reason="needs exactly one GPU")
def test_two_ranks_are_refused_one_card(tmp_path):
    with pytest.raises(DeviceError, match="2 ranks need a GPU each"):
        engine(save_toy(tmp_path, **SMALL), tensor_parallel_size=2)
