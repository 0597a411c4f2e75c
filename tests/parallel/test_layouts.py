"""What is refused, explained and read, before any rank starts."""

import json
import subprocess
import sys

import pytest

from tailrace import LLM, ConfigError
from tailrace.checkpoint import Checkpoint, ModelConfig
from tailrace.config import LlmArgs
from tailrace.layers.shard import Shard
from tailrace.layers.weights import Weights
from tailrace.models import NoTarget, resolve_target
from tailrace.ops.cpu import CpuDevice, CpuStore
from tailrace.service.preflight import explain
from tests.cli.test_explain import GPT_OSS_20B
from tests.support.ranks import layout
from tests.support.toy import OWN_SIZES, TOY, save_toy

LLAMA = TOY | {"architectures": ["LlamaForCausalLM"]}
GLM = TOY | OWN_SIZES["glm_moe_dsa"] | {"architectures": ["GlmMoeDsaForCausalLM"]}
BERT = {"architectures": ["BertModel"], "model_type": "bert"}


@pytest.mark.parametrize(
    ("config", "text", "options", "message"),
    [
        (LLAMA, "tp4", {}, "4 cannot split 6 attention heads with 2 KV heads. These sizes can: 1, 2, 6"),
        (LLAMA, "tp3", {}, "3 cannot split"),
        (LLAMA, "pp3", {}, "3 ranks cannot share the 2 layers"),
        (LLAMA, "tp2 ep2", {}, "Llama cannot take moe_expert_parallel_size 2"),
        (GPT_OSS_20B, "tp64 ep64", {}, "64 ranks cannot share the 32 experts"),
        (GPT_OSS_20B, "ep2", {}, r"tensor_parallel_size \(1\) must be a multiple"),
        (GLM, "pp2", {}, "GlmMoeDsa cannot take pipeline_parallel_size 2"),
        (BERT, "tp2", {}, "cannot take tensor_parallel_size 2"),
        (LLAMA | {"architectures": ["OlmoForCausalLM"]}, "tp2", {}, "autodeploy.*tensor_parallel_size"),
        (LLAMA, "tp2", {"backend": "autodeploy"}, "autodeploy.*tensor_parallel_size"),
        (LLAMA, "pp2", {"backend": "mocker"}, "mocker.*pipeline_parallel_size"),
        (LLAMA, "", {"orchestrator_type": "ray"}, "'orchestrator_type' places ranks"),
        (LLAMA, "tp0", {}, "tensor_parallel_size"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, config, text, options, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises((ConfigError, NoTarget), match=message):
        LLM(tmp_path, skip_tokenizer_init=True, **layout(text), **options)


def test_a_route_of_the_callers_own_is_not_split(monkeypatch):
    from tailrace.models import registry
    from tailrace.models.llama.modeling import Llama

    monkeypatch.setitem(registry._routes, "Mine", lambda *_: Llama)
    with pytest.raises(NoTarget, match="a route that you have registered"):
        resolve_target(
            ModelConfig({"architectures": ["Mine"]}, "test"), LlmArgs(model="m", tensor_parallel_size=2)
        )


def test_without_torch_the_error_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    monkeypatch.setattr("tailrace.backends.ranks.backend.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"torch is missing: pip install 'tailrace\[distributed\]'"):
        LLM(tmp_path, skip_tokenizer_init=True, tensor_parallel_size=2)


def test_explain_gives_the_largest_ranks_part_and_counts_copied_kv_heads(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_20B))

    def lines(text):
        return explain(LlmArgs.parse({"model": tmp_path, "device": "cpu", **layout(text)}))

    whole, halves = lines(""), lines("tp2 ep2")
    assert "Ranks" not in whole
    assert halves["Ranks"].startswith("2 ranks (tensor 2, moe_expert 2), as local processes over gloo")
    assert "about 6.9 GB" in halves["Ranks"]
    assert (halves["Weights"], halves["KV cache"]) == (whole["Weights"], whole["KV cache"])
    assert lines("pp2")["KV cache"] == whole["KV cache"]
    assert lines("tp16")["KV cache"].startswith("49,152 bytes")  # Its 8 heads, each on two ranks.


@pytest.mark.parametrize("sizes", [(2, 1, 1), (1, 2, 1), (2, 1, 2)], ids=["tp2", "pp2", "ep2"])
def test_a_rank_reads_only_its_part_of_the_file(tmp_path, monkeypatch, sizes):
    """The system counts what is read. Cuts by column are mapped, and count as what is copied from them."""
    from tailrace.checkpoint import pieces

    folder = save_toy(tmp_path, "mixtral", num_local_experts=4, intermediate_size=512)
    checkpoint, copied, stored = Checkpoint.open(str(folder)), [], pieces._Piece.stored
    target, tensors = resolve_target(checkpoint.config, LlmArgs(model="m")), checkpoint.tensors()
    monkeypatch.setattr(pieces._Piece, "stored", lambda self: copied.append(stored(self)) or copied[-1])

    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1]) + sum(each.nbytes for each in copied)

    store = CpuStore(CpuDevice(1))
    target(checkpoint.config, Weights(tensors, store, Shard(1, *sizes)))
    before = bytes_read()
    store.load()
    assert 0.45 < (bytes_read() - before) / sum(each.nbytes for each in tensors.values()) < 0.55


def test_one_device_imports_nothing_of_this(tmp_path):
    program = (
        "import sys, tailrace;"
        "tailrace.LLM(sys.argv[1], skip_tokenizer_init=True, device='cpu').generate([3]);"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program, save_toy(tmp_path)], text=True).split()
    ours = "backends.ranks", "ops.collectives", "ops.cpu.segments"
    assert "tailrace.backends.cpu" in modules
    assert not {"torch", "ray", *(f"tailrace.{name}" for name in ours)} & set(modules)
