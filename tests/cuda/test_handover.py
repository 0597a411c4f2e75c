"""Blocks that leave one engine's pools and enter another's give the same bits."""

import pytest

from tests.cuda.harness import DEVICE, HALF
from tests.cuda.test_engine import SMALL
from tests.cuda.test_families import small
from tests.disaggregated.handing import check_handover
from tests.support.toy import save_toy

OPTIONS = {"device": "cuda", "engine_process": False, "max_batch_size": 2, "max_num_tokens": 64}


def test_two_blocks_of_plain_kv(tmp_path):
    check_handover(save_toy(tmp_path, dtype=HALF, **SMALL), [35], 2, spoils=False, **OPTIONS)


@pytest.mark.slow
@pytest.mark.skipif(not DEVICE.has_fp8, reason="needs Hopper")
def test_both_pools_in_fp8_with_their_scales(tmp_path):
    check_handover(small(tmp_path, "gemma3", dtype=HALF), [4], 1, False, kv={"dtype": "fp8"}, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen4_exp"])
def test_cached_rows_and_states(tmp_path, family):
    check_handover(small(tmp_path, family), [3], 1, spoils=False, **OPTIONS)
