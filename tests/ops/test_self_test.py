"""The CPU's self-test passes right kernels, catches wrong ones, and moves any load to another set."""

import logging
from functools import cache

import numpy as np
import pytest

from tailrace import LLM, ConfigError, SamplingParams
from tailrace.checkpoint.tensor import SCALED_FORMATS
from tailrace.ops.cpu import device as devices
from tailrace.ops.cpu import instruction_sets, self_test
from tailrace.ops.interface import FLOAT_FORMATS, INTEGER_FORMATS
from tests.support.ranks import forked_ranks, split
from tests.support.toy import save_toy

FORMATS = FLOAT_FORMATS + INTEGER_FORMATS + SCALED_FORMATS
SETS = instruction_sets()
INT16 = ["int16"] * devices.CpuDevice(1, SETS[0]).has_int16
needs_two_sets = pytest.mark.skipif(len(SETS) < 2, reason="needs a second instruction set")


def wrong_lane(y):
    y[:, 5] = y[:, 4]


def dropped_tail(y):
    y[:, -1] = 0


def saturated(y):
    limit = 0.9 * np.abs(y).max()
    y.clip(-limit, limit, out=y)


def one_nan(y):
    y[-1, 1] = np.nan


def off_by_2_percent(y):
    y *= 1.02


@pytest.fixture
def spoil(monkeypatch):
    """Applies `fault` to the output of an op, in the given sets and for the given numbers of rows."""
    make_segment, run_once, tested = self_test._segment, self_test._run_once.__wrapped__, []

    def note_and_run(name, *check):
        tested.append(name)
        return run_once(name, *check)

    def spoil(op, fault, sets=SETS[:1], row_counts=range(1000)):
        class Segment:
            def __init__(self, device, name, y, *inputs, **settings):
                self._real, self._y = make_segment(device, name, y, *inputs, **settings), y
                self._is_spoilt = name == op and tested[-1] in sets

            def run(self, rows, **batch):
                self._real.run(rows, **batch)
                if self._is_spoilt and rows in row_counts:
                    fault(self._y[:rows])

        monkeypatch.setattr(self_test, "_segment", Segment)
        monkeypatch.setattr(self_test, "_run_once", cache(note_and_run))
        return tested

    monkeypatch.setattr(devices, "_failed_sets", set())
    monkeypatch.delenv("TAILRACE_ISA", raising=False)
    return spoil


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return save_toy(tmp_path_factory.mktemp("toy"), dtype="bfloat16", num_hidden_layers=1)


def answer(llm):
    return llm.generate([5, 6, 7], SamplingParams(max_tokens=4, temperature=0)).outputs[0].token_ids


def test_right_kernels_pass(isa):
    assert self_test.find_fault(isa, FORMATS, ["float32", "float16"], True) is None
    int16 = ["int16"] * devices.CpuDevice(1, isa).has_int16
    assert self_test.find_fault(isa, int16, ["int8", *int16], False) is None


@pytest.mark.parametrize("fault", [wrong_lane, dropped_tail, saturated, one_nan, off_by_2_percent])
def test_a_fault_is_caught_in_every_format_and_path(spoil, fault):
    def found(check, dtype):
        return self_test._run_once(SETS[0], check, dtype) or "nothing"

    for format in *FORMATS, *INT16, *["int12"] * len(INT16):
        for rows in 1, 5, 19 if format in (*INTEGER_FORMATS, "nvfp4") else 37:
            spoil("linear", fault, row_counts=[rows])
            assert found(self_test._check_matmul, format).startswith(f"the {format} matmul of {rows} row")
    for dtype in "float32", "float16", "int8", *INT16:
        for rows, phase in (11, "prefill"), (1, "decode"):
            spoil("paged_attention", fault, row_counts=[rows])
            assert found(self_test._check_paged_attention, dtype).startswith(
                f"{phase} attention with the {dtype}"
            )
    spoil("row_attention", fault)
    assert found(self_test._check_row_attention, "float16").startswith("latent attention")


@needs_two_sets
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("linear", {}),
        ("paged_attention", {}),
        pytest.param("linear", {"backend": "autodeploy"}, marks=pytest.mark.slow),
    ],
)
def test_a_load_takes_the_next_set_and_says_why(spoil, monkeypatch, caplog, toy, op, options):
    tested = spoil(op, wrong_lane)
    with caplog.at_level(logging.WARNING), LLM(toy, skip_tokenizer_init=True, **options) as llm:
        assert f"{SETS[1]}, " in llm._service.info.summary
        tokens = answer(llm)
    (warning,) = (each for each in caplog.messages if "self-test" in each)
    assert warning.startswith(f"The {SETS[0]} kernels failed their self-test: ")
    assert warning.endswith(f"Taking the next instruction set, {SETS[1]}.")

    tested.clear()
    monkeypatch.setenv("TAILRACE_ISA", SETS[1])
    with LLM(toy, skip_tokenizer_init=True, **options) as llm:
        assert answer(llm) == tokens
    assert not tested, "each check runs once in a process"


def test_the_formats_and_the_kv_type_in_use_are_the_ones_tested(spoil, monkeypatch, toy):
    checks = []
    monkeypatch.setattr(self_test, "_run_once", lambda _, check, dtype: checks.append((check, dtype)))
    LLM(toy, skip_tokenizer_init=True, quantization="q4_0", kv_cache_config={"dtype": "int8"}).shutdown()
    assert {(self_test._check_matmul, "q4_0"), (self_test._check_paged_attention, "int8")} <= set(checks)
    assert {dtype for _, dtype in checks} == {"float32", "q4_0", "int8"}


def test_a_forced_set_fails_with_the_cause(spoil, monkeypatch, toy):
    spoil("paged_attention", one_nan)
    monkeypatch.setenv("TAILRACE_ISA", SETS[0])
    with pytest.raises(
        ConfigError, match=r"prefill attention with the \w+16 KV cache gave nan.*TAILRACE_ISA"
    ):
        LLM(toy, skip_tokenizer_init=True)


def test_nothing_is_served_if_every_set_fails(spoil, toy):
    spoil("linear", dropped_tail, sets=SETS)
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"The {SETS[-1]} kernels failed.*no other instruction set"):
            LLM(toy, skip_tokenizer_init=True)


@needs_two_sets
def test_a_draft_model_is_tested_on_its_own_formats(spoil, caplog, toy):
    spoil("linear", wrong_lane, row_counts=[19])  # Only the integer formats are run on this many rows.
    draft = {
        "decoding_type": "Draft_Target",
        "speculative_model": toy,
        "quantization": "q8_0",
        "max_draft_len": 2,
    }
    with LLM(toy, skip_tokenizer_init=True, speculative_config=draft) as llm:
        assert len(answer(llm)) == 4
    assert "the q8_0 matmul of 19 rows" in caplog.text


@needs_two_sets
@pytest.mark.slow
def test_an_encoder_takes_the_next_set(spoil, tmp_path):
    from tests.encoders.test_checkpoints import save

    spoil("paged_attention", wrong_lane)
    save(tmp_path)
    with LLM(tmp_path, skip_tokenizer_init=True) as llm:
        assert f"{SETS[1]}, " in llm._service.info.summary


@needs_two_sets
@pytest.mark.slow
def test_all_ranks_leave_a_set_that_failed_on_one(monkeypatch, toy):
    monkeypatch.delenv("TAILRACE_ISA", raising=False)
    with forked_ranks("tests.support.faulty_rank"):
        with split(toy, "tp2") as llm:
            assert f"{SETS[1]}, " in llm._service.info.summary, "this is rank 0's"
            assert len(answer(llm)) == 4
        monkeypatch.setenv("TAILRACE_ISA", SETS[0])
        with pytest.raises(ConfigError, match="self-test: on rank 1, a lane is wrong"):
            split(toy, "tp2")
