"""From flags, files and --set to the server's options."""

from pathlib import Path

import pytest

from tailrace.cli import main
from tailrace.cli.serve import FLAGS
from tailrace.config import KvCacheConfig
from tailrace.server import lifecycle
from tailrace.server.options import ServeArgs

YAML = """\
# Für später
max_batch_size: 8
served_model_name: modèle
kv_cache_config:
  max_tokens: 4096
  enable_block_reuse: false
"""
FROM_YAML = ServeArgs(
    model="m",
    max_batch_size=8,
    served_model_name="modèle",
    kv_cache_config=KvCacheConfig(max_tokens=4096, enable_block_reuse=False),
)


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs `tailrace serve` up to the point of serving. Gives the options, or the line of the error."""
    monkeypatch.delenv("TAILRACE_API_KEY", raising=False)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setattr("tailrace.cli.serve.log_to_stderr", lambda level: None)

    def run(*arguments, config=None):
        served = []
        monkeypatch.setattr(lifecycle, "serve", served.append)
        if config is not None:
            path = tmp_path / "options.yaml"
            path.write_bytes(config.encode() if isinstance(config, str) else config)
            arguments = (*arguments, "--config", str(path))
        with pytest.raises(SystemExit) as stop:
            main(["serve", *arguments])
        if served:
            return served[0]
        assert stop.value.code in (1, 2)
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def test_no_flag_has_a_default_of_its_own(run):
    assert run("m") == ServeArgs(model="m")


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--max-batch_size 3 --max_num-tokens=64", {"max_batch_size": 3, "max_num_tokens": 64}),
        ("--hf-revision 0123456 --tp_size 1 --pp-size 1", {"revision": "0123456"}),
        ("--served-model-name a-b --api-key 007", {"served_model_name": "a-b", "api_key": "007"}),
        ("--kv_cache_free_gpu_memory_fraction .5", {"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}),
        (
            "--disable-chunked-prefill --trust_remote_code",
            {"enable_chunked_prefill": False, "trust_remote_code": True},
        ),
        ("--backend pytorch --modeling-v2 off", {"backend": "pytorch", "modeling_v2": "off"}),
        (
            "--set modeling_v2=off --set kv-cache-config.max-bytes=2e9",
            {"modeling_v2": "off", "kv_cache_config": {"max_bytes": 2 * 10**9}},
        ),
        (
            "--quantization Q4_0 --kv_cache_dtype int8 --max_beam_width 1 --no-telemetry",
            {"max_beam_width": 1, "quantization": "q4_0", "kv_cache_config": {"dtype": "int8"}},
        ),
        ("--threads 2 --set threads=null --set api_key=a=b", {"api_key": "a=b"}),
    ],
)
def test_flags(run, arguments, options):
    assert run("m", *arguments.split()) == ServeArgs.parse({"model": "m", **options})


def test_set_beats_a_flag_which_beats_the_file_field_by_field(run):
    config = YAML + "threads: 1\nmax_seq_len: 100\nenable_chunked_prefill: false\n"
    flags = "--set threads=3 --threads 2 --max_batch_size 128 --free_gpu_memory_fraction 0.5"
    args = run("m", *flags.split(), "--set", "kv_cache_config={max_tokens: 64}", config=config)
    assert (args.threads, args.max_batch_size, args.max_seq_len, args.enable_chunked_prefill) == (
        3,
        128,
        100,
        False,
    )
    assert args.kv_cache_config == KvCacheConfig(
        max_tokens=64, enable_block_reuse=False, free_gpu_memory_fraction=0.5
    )


def test_the_key_may_come_from_the_environment_but_never_empty(run, monkeypatch):
    monkeypatch.setenv("TAILRACE_API_KEY", "one")
    assert (run("m").api_key, run("m", "--api_key", "two").api_key) == ("one", "two")
    assert not hasattr(run("m").llm_args(), "api_key")
    monkeypatch.setenv("TAILRACE_API_KEY", "")
    assert "api_key" in run("m")


@pytest.mark.parametrize(
    "config",
    [
        YAML,
        *(YAML.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        YAML.replace("\n", "\r\n"),
        YAML.replace("\n", "\r"),
        f"---\n{YAML}...\n---\n",
        YAML.replace(": 8", ': "8"').replace("false", "No"),
        YAML.replace(": 8", ": 008").replace("4096", "4_096"),
        YAML.replace("  max_tokens: 4096", "  <<: {max_tokens: 4096, enable_block_reuse: true}"),
        YAML + "scheduler_config:\n  # target_step_ms: 5\nlora_config: ~\nmax_seq_len:\n",
        YAML.replace("  max_tokens: 4096\n", "") + "kv_cache_config.max_tokens: 4096",
    ],
    ids=range(14),
)
def test_yaml_as_people_save_it(run, config):
    assert run("m", config=config) == FROM_YAML


@pytest.mark.parametrize(("text", "value"), [("null", None), ("~", None), ("", None), ("Auto", "auto")])
def test_speculation_is_turned_off_by_null(run, text, value):
    assert run("m", config=f"speculative_config: {text}").speculative_config == value
    assert run("m", "--set", f"speculative_config={text or 'null'}").speculative_config == value


@pytest.mark.parametrize("config", ["", "\n", "# nothing\n", "---\n", b"\xef\xbb\xbf"])
def test_an_empty_file_sets_nothing(run, config):
    assert run("m", config=config) == ServeArgs(model="m")


def test_text_options_keep_their_text(run):
    args = run(config="model: 1.10\nmodeling_v2: off\nrevision: 1e10\nstall_timeout: 1e-3")
    assert (args.model, args.modeling_v2, args.revision, args.stall_timeout) == ("1.10", "off", "1e10", 0.001)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("max_batchsize: 3", "nearest is 'max_batch_size'"),
        ("kv_cache_config:\n  max_token: 3", "nearest is 'kv_cache_config.max_tokens'"),
        ("enable_block_reuse: false", "nearest is 'kv_cache_config.enable_block_reuse'"),
        ("moe_config: {backend: TRITON}", "moe_config"),
        ("speculative_config: {decoding_type: Eagle3}", "supported: 'NGram', 'Draft_Target'"),
        ("threads: 1\nport: 1\nthreads: 2", "line 3: 'threads' is already set on line 1"),
        ("kv_cache_config:\n  max_tokens: 1\n  max-tokens: 2", "'kv_cache_config.max_tokens' is already set"),
        ("threads: many", "threads"),
        ("threads: 1.5", "threads"),
        ("threads: [1]", "threads"),
        ("stall_timeout: nan", "stall_timeout"),
        ("stall_timeout: 0,5", "stall_timeout"),
        ("kv_cache_config: 5", "kv_cache_config"),
        ("kv_cache_config:\n\tmax_tokens: 1", "Line 2 has a tab"),
        ("kv_cache_config:\n\xa0\xa0dtype: float16", "Line 2 has the space U+00A0"),
        ("threads:\xa02\nport: 1", "Line 1 has the space U+00A0"),
        ("# copied\r\nthreads:\xa02", "Line 2 has the space U+00A0"),
        ("threads: 1\n---\nthreads: 2", "second document"),
        ("- threads", "name: value"),
        ("threads:2", "name: value"),
        ("? [a]\n: 1", "plain text"),
        ("threads: &a [*a]", "recursive"),
        ("threads: !!python/object/apply:os.getpid []", "python/object"),
        ("threads: " + "[" * 2000, "nested"),
        ("threads: \x00\x01", "not YAML"),
        (YAML.encode("cp1252"), "line 1: the text is not UTF-8"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_file_gets_one_line_with_the_cause(run, config, cause):
    assert cause in run("m", config=config)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "MODEL"),
        ("m --config nowhere.yaml", "nowhere.yaml"),
        ("m --config .", "directory"),
        ("m --max_batch_sise 1", "--max_batch_size"),
        ("m --tool_parser kimi_k2", "'hermes'"),
        ("m --tp_size 0", "tensor_parallel_size"),
        ("m --kv_cache_dtype nvfp4", "kv_cache_config.dtype"),
        ("m --quantization nvfp4", "'q8_0', 'q4_0'"),
        ("m --max_beam_width 33", "max_beam_width"),
        ("m --dtype int4", "'float32'"),
        ("m --port 70000", "port"),
        ("m --threads 0", "threads"),
        ("m --shutdown_grace -1", "shutdown_grace"),
        ("m --api_key=", "api_key"),
        ("m --set api_key=", "no value"),
        ("m --set threads", "PATH=VALUE"),
        ("m --set thread=2", "nearest is 'threads'"),
        ("m --set threads.count=2", "threads"),
    ],
)
def test_bad_arguments_get_one_line_with_the_cause(run, arguments, cause):
    assert cause in run(*arguments.split())


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    names = [
        name for flag in FLAGS for name in flag.names.replace("/", " ").split() if not name.startswith("no_")
    ]
    assert [name for name in names if f"`--{name}`" not in manual] == []
