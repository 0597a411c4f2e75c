"""Adapters through the whole engine, against the same updates merged into transformers' weights."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tailrace import DeviceError, LoRARequest
from tailrace.ops.cuda.adapters import AdapterTables
from tests.cuda.harness import HALF
from tests.cuda.test_engine import SMALL, engine
from tests.support.adapters import PROJECTIONS, bits, exact, prompt, write_adapter
from tests.support.native import require_native_targets  # noqa: F401
from tests.support.toy import save_toy
from tests.support.truth import scored, transformers_logprobs


def errors(tmp_path, family, config, adapter_options, **options):
    """Ours, and for scale the base model's. A GPU's machine need not have PEFT."""
    base = save_toy(tmp_path / "base", family, **SMALL | config)
    adapter = write_adapter(tmp_path / "a", base, **adapter_options)
    with engine(base, lora_config={"lora_dir": adapter, "max_lora_rank": 20}, **options) as llm:
        ids, (rows, tokens, ours) = scored(llm, prompt(17), 2, 1, LoRARequest("a", 1))
    without = transformers_logprobs(base, ids)[rows, tokens]
    weights, updates = (
        load_file(each) for each in (base / "model.safetensors", adapter / "adapter_model.safetensors")
    )
    for name in (name for name in updates if "lora_A" in name):
        module = name.removeprefix("base_model.model.").replace(".lora_A", "")
        weights[module] = weights[module] + updates[name.replace("lora_A", "lora_B")] @ updates[name]
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    truth = transformers_logprobs(base, ids)[rows, tokens]
    return np.abs(ours - truth), np.abs(without - truth)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "adapter"),
    [
        ("qwen2", {}, {"rank": 19, "targets": PROJECTIONS[1:]}),
        (
            "phi3",
            {"intermediate_size": 600},
            {"targets": ["qkv_proj", "gate_up_proj", "down_proj"]},
        ),
    ],
)
def test_float32_matches_merged_weights(tmp_path, family, config, adapter):
    ours, without = errors(tmp_path, family, config, adapter)
    assert ours.max() < 1e-4 and without.max() > 0.1


@pytest.mark.slow
def test_a_quantized_base_whose_products_are_cut(tmp_path):
    ours, without = errors(tmp_path, "llama", {"intermediate_size": 1100}, {}, quantization="q8_0")
    assert ours.mean() < without.mean() / 10


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    base = save_toy(tmp_path_factory.mktemp("lora") / "base", dtype=HALF, **SMALL)
    write_adapter(base.parent / "a", base, seed=1)
    write_adapter(base.parent / "b", base, seed=2, targets=["v_proj", "up_proj"])
    return base


@pytest.mark.slow
def test_a_mixed_batch_sums_each_request_in_the_order_that_it_has_alone(small, monkeypatch):
    loras = [LoRARequest("a", 1, small.parent / "a"), None, LoRARequest("b", 2, small.parent / "b")]
    with engine(small) as plain:
        base = bits(plain.generate(prompt(3), exact(2)))
    with engine(small, lora_config={"max_lora_rank": 4}) as llm:
        first, last = (bits(llm.generate(prompt(3), exact(2), lora_request=each)) for each in loras[::2])
        assert first != base != last != first
        for _ in "in a padded graph", "with more tiles than a graph has":
            assert list(map(bits, llm.generate([prompt(3)] * 3, exact(2), lora_request=loras))) == [
                first,
                base,
                last,
            ]
            monkeypatch.setattr(AdapterTables, "graph_tiles", lambda self, rows: min(rows, 1))


def test_an_adapter_that_does_not_fit_the_card_is_refused(small, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(AdapterTables, "load", full)
    with pytest.raises(DeviceError, match="no room for the adapter"):
        engine(small, lora_config={"lora_dir": small.parent / "a"})
