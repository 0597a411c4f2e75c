import gc
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tailrace
from tailrace import LLM, EngineError, SamplingParams, UnavailableError
from tests.support.server import wait_until

ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True)


@pytest.fixture
def threads_left():
    """With the cycle collector off, so that only reference counts can free an LLM."""
    before = set(threading.enumerate())
    gc.disable()
    yield lambda: set(threading.enumerate()) - before
    gc.enable()


def run_script(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=120)


def test_a_dropped_llm_cleans_up_though_its_outputs_live(toy_folder, threads_left):
    llm = LLM(toy_folder)
    outputs = llm.generate(["a", "b"])
    llm.generate_async("a", ENDLESS)
    assert threads_left()
    del llm
    wait_until(lambda: not threads_left())
    assert outputs[1].outputs[0].length == 32


def test_a_result_keeps_a_temporary_llm_alive_until_it_is_in(toy_folder, strings, threads_left):
    with strings.pulled("hold"):
        output = LLM(toy_folder).generate_async("a")
        gc.collect()
    assert output.result().outputs[0].length == 32
    wait_until(lambda: not threads_left())


def test_shutdown_fails_open_and_later_requests(toy_folder, strings):
    with strings.pulled("slow"), LLM(toy_folder) as llm:
        output = llm.generate_async("a", ENDLESS, streaming=True)
    assert output.finished
    for use in output.result, lambda: next(output), lambda: llm.generate("a"):
        with pytest.raises(UnavailableError, match="shut down"):
            use()
    llm.shutdown()


def test_a_dead_engine_raises(toy_folder, strings):
    with LLM(toy_folder) as llm, strings.pulled("crash"):
        with pytest.raises(EngineError):
            llm.generate("a")
        with pytest.raises(UnavailableError, match="failed"):
            llm.generate("a")


def test_a_stalled_engine_raises(toy_folder, strings):
    llm = LLM(toy_folder, stall_timeout=0.2)
    with llm, strings.pulled("hold"), pytest.raises(UnavailableError, match="stall_timeout"):
        llm.generate("a")


@pytest.mark.parametrize("ending", ["", "del output, llm"])
def test_a_script_may_end_during_a_step(smol, ending):
    result = run_script(f"""
import time
from tailrace import LLM, SamplingParams
llm = LLM({str(smol)!r})
output = llm.generate_async([30] * 4000, SamplingParams(max_tokens=4000))
time.sleep(0.2)
print("done")
{ending}
""")
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")


def test_a_forked_child_gets_an_error_and_the_parent_carries_on(toy_folder):
    result = run_script(f"""
import os, sys
from tailrace import LLM, UnavailableError
llm = LLM({str(toy_folder)!r})
if os.fork() == 0:
    try:
        llm.generate([5])
    except UnavailableError:
        sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), llm.generate([5]).outputs[0].length)
""")
    assert result.stdout == "7 32\n", result.stderr


def test_a_forked_child_never_waits_for_its_parents_request(toy_folder):
    result = run_script(f"""
import asyncio, os, signal
from tailrace import LLM, SamplingParams, UnavailableError
llm = LLM({str(toy_folder)!r})
output = llm.generate_async([5], SamplingParams(max_tokens=8000, ignore_eos=True))
if os.fork() == 0:
    signal.alarm(20)
    for use in output.result, output.abort, lambda: list(output), lambda: asyncio.run(output.aresult()):
        try:
            use()
        except UnavailableError:
            print("refused", flush=True)
    os._exit(0)
os.wait()
""")
    assert result.stdout == "refused\n" * 4, result.stderr


def test_importing_the_package_loads_nothing_heavy():
    result = run_script("""
import sys
from tailrace import KvCacheConfig, SamplingParams
print(sorted(sys.modules.keys() & {"numpy", "tokenizers", "tailrace.engine"}))
from tailrace import LLM
print(sorted(sys.modules.keys() & {"uvicorn", "click", "rich", "yaml", "prometheus_client", "torch"}))
""")
    assert result.stdout == "[]\n[]\n", result.stderr


def test_every_export_exists_and_is_in_the_manual():
    manual = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/python-api.md").read_text()))
    assert all(getattr(tailrace, name) for name in tailrace.__all__)
    assert {*tailrace.__all__, *SamplingParams.__slots__} <= manual
    assert not hasattr(tailrace, "ModelService")
