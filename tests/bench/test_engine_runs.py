"""`throughput`, `latency` and `profile` on an engine in this process."""

import json
import signal

import pytest

from tailrace import LLM, SamplingParams
from tailrace.backends.cpu import CpuBackend

ROWS = [{"task_id": 10 + n, "input_ids": [100 + n] * 70, "output_tokens": 3 + n} for n in range(4)]
NO_GUESSES = "--set speculative_config=null"  # They follow the clock, and count as work.
RUN = "--dataset d.jsonl --threads 1 --report_json r.json"


def test_throughput_writes_every_file(bench, toy, dataset, saved, tmp_path):
    dataset([*ROWS, {"prompt": "Hello there", "output_tokens": 2}])
    files = "--output_json o.json --request_json q.json --iteration_log i.log"
    outcome = bench(f"-m name --model_path {toy} throughput {RUN} --streaming {files}")
    assert outcome.code == 0
    assert "282 tokens, 56.4 a request; 0 from the cache" in outcome.out
    assert "Gap between tokens" in outcome.out and "% of this machine's 1,000" in outcome.out

    report = saved("r.json")
    assert (report["engine"]["model"], report["engine"]["model_path"]) == ("name", str(toy))
    assert (report["dataset"]["max_sequence_length"], report["dataset"]["avg_osl"]) == (76, 4)
    assert [(each["task_id"], each["output_tokens"]) for each in saved("q.json")] == [
        *((row["task_id"], row["output_tokens"]) for row in ROWS),
        (4, 2),
    ]
    steps = [json.loads(line) for line in (tmp_path / "i.log").read_text().splitlines()]
    assert sum(step["numGenTokens"] for step in steps) == report["request_info"]["total_output_tokens"] == 20
    with LLM(toy, threads=1) as llm:
        (output,) = llm.generate(ROWS[3]["input_ids"], SamplingParams(max_tokens=6, ignore_eos=True)).outputs
        assert saved("o.json")["3"] == llm.tokenizer.decode(output.token_ids)


def test_warm_up_adds_no_work_and_no_cache_hit_but_a_repeated_prompt_hits(bench, toy, dataset, saved):
    dataset([ROWS[0], ROWS[1], ROWS[0]])
    work = []
    for warmup in 0, 5:
        assert bench(f"-m {toy} latency {RUN} {NO_GUESSES} --warmup {warmup} --request_json q.json").code == 0
        assert [each["cached_tokens"] for each in saved("q.json")] == [0, 0, 64]
        work.append([saved("r.json")["roofline"][name] for name in ("bytes_read", "float_ops")])
    assert work[0] == pytest.approx(work[1]) and min(work[0]) > 0
    assert (saved("r.json")["world_info"]["max_batch_size"], saved("r.json")["load"]["concurrency"]) == (1, 1)


def test_trtllm_benchs_flags_reach_the_engine_and_a_small_queue_drops_nothing(bench, toy, dataset, saved):
    dataset(ROWS)
    flags = (
        "--backend pytorch --tp 1 --pp 1 --ep 1 --beam_width 1 --kv_cache_free_gpu_mem_fraction 0.5 "
        "--scheduler_policy guaranteed_no_evict --disable_chunked_context --max_seq_len 99 --concurrency -1 "
        "--max_batch_size 1 --max_queue_size 1 --num_requests 3 --no_skip_tokenizer_init"
    )
    assert bench(f"-m {toy} -w . --no-telemetry throughput {RUN} {flags}").code == 0
    report = saved("r.json")
    names = ("scheduling_policy", "kv_cache_percentage", "max_num_tokens")
    assert [report["world_info"][name] for name in names] == ["GUARANTEED_NO_EVICT", 50, 99]
    assert report["request_info"]["num_requests"] == 3 and "streaming_metrics" not in report


def test_a_beam_width_makes_each_request_a_search(bench, toy, dataset, saved):
    dataset(ROWS[:1])
    work = []
    for width in 1, 8:
        assert bench(f"-m {toy} throughput {RUN} {NO_GUESSES} --beam_width {width} --streaming").code == 0
        assert ("streaming_metrics" in saved("r.json")) == (width == 1)
        work.append(saved("r.json")["roofline"]["float_ops"])
    assert work[1] > work[0]


def test_eos_id_and_sampler_options(bench, toy, dataset, saved, tmp_path):
    dataset(ROWS[:1])
    with LLM(toy, threads=1) as llm:
        params = SamplingParams(max_tokens=3, temperature=5, seed=3)
        second = llm.generate(ROWS[0]["input_ids"], params).outputs[0].token_ids[1]
    (tmp_path / "s.yaml").write_text("temperature: 5\nseed: 3\n")
    outcome = bench(f"-m {toy} throughput {RUN} --sampler_options s.yaml --eos_id {second}")
    assert saved("r.json")["request_info"]["total_output_tokens"] == 2
    assert "1 ended before their output_tokens" in outcome.out


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"input_ids": [10**6]}, "not a token id"), ({"output_tokens": 9000}, "context length")],
)
def test_a_row_that_the_model_cannot_run_is_named(bench, toy, dataset, row, cause):
    dataset([ROWS[0], ROWS[1] | row])
    outcome = bench(f"-m {toy} throughput {RUN}")
    assert outcome.code == 1 and "d.jsonl, line 2: " in outcome.err and cause in outcome.err


def test_a_dead_engine_is_an_error(bench, toy, dataset, monkeypatch):
    dataset(ROWS)
    monkeypatch.setattr(CpuBackend, "submit", lambda *_: 1 / 0)
    outcome = bench(f"-m {toy} throughput {RUN} --warmup 0")
    assert outcome.code == 1 and "The engine has failed with ZeroDivisionError" in outcome.err


def test_a_profile_runs_the_step_that_was_asked_for(bench, toy, saved):
    def attention_ops(batch, new_tokens, context):
        shape = f"--batch {batch} --new_tokens {new_tokens} --context {context}"
        outcome = bench(f"-m {toy} profile {shape} --device cpu --threads 1 --repeats 2 --report_json p.json")
        assert outcome.code == 0 and "Gop/s" in outcome.out and "paged_attention" in outcome.out
        ops = {op["name"]: op for op in saved("p.json")["ops"]}
        assert sum(op["share"] for op in ops.values()) == pytest.approx(1)
        return ops["paged_attention"]["float_ops"]

    assert attention_ops(3, 2, 600) == 3 * (601 + 602) * attention_ops(1, 1, 0)


def test_a_profile_that_does_not_fit_is_refused(bench, toy):
    assert "max_seq_len allows 8192" in bench(f"-m {toy} profile --context 8191").err
    small_pool = "--max_seq_len 64 --set kv_cache_config.max_tokens=64"
    assert "3 KV blocks, but the pool allows 2" in bench(f"-m {toy} profile --batch 3 {small_pool}").err


def test_ctrl_c_while_the_limits_are_measured_keeps_the_run(bench, toy, dataset, saved, monkeypatch):
    dataset(ROWS)
    monkeypatch.setattr(
        "tailrace.bench.targets.engine.measure_limits", lambda *_: signal.default_int_handler(2, None)
    )
    outcome = bench(f"-m {toy} throughput {RUN}")
    assert outcome.code == 130 and "4 succeeded, 0 failed\n" in outcome.out
    assert "performance" in saved("r.json") and "roofline" not in saved("r.json")


def test_a_name_that_is_not_utf8_is_escaped_in_the_report(bench, toy, dataset, saved):
    dataset(ROWS[:1])
    assert bench(f"-m caf\udce9 --model_path {toy} throughput {RUN}").code == 0
    assert saved("r.json")["engine"]["model"] == r"caf\udce9"
