"""What `explain` says of published configs, against a count of the parameters of transformers' own models."""

import json
import re

import pytest
import torch
import transformers

from tailrace.backends.dry_run import dry_run
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tests.checkpoint.test_hub_preflight import PUBLISHED
from tests.quantized.toys import FILES, TOYS

# Bytes for each weight in memory. Block FP8 has a float32 scale for each 128 inputs of each row.
BLOCK_FP8, NVFP4, INT4, MXFP4 = 1 + 4 / 128, 0.5 + 1 / 16, 0.5 + 2 / 32, 0.5 + 1 / 32
EXPERTS = r"\.experts\.(gate_up|up|down)_proj$"
LAYERS = {r"_proj(_with_mqa)?(\.weight)?$|\.(wk|wq_b)\.weight$": BLOCK_FP8}
# Which of transformers' parameters each publisher quantized. The others are in 16 bits.
QUANTIZED = {
    "MiniMaxAI--MiniMax-M2.5": LAYERS,
    "Qwen--Qwen3-30B-A3B-FP8": LAYERS,
    "deepseek-ai--DeepSeek-V3": LAYERS,
    "deepseek-ai--DeepSeek-V3.2": LAYERS,
    "moonshotai--Kimi-K2-Instruct": LAYERS,
    "moonshotai--Kimi-K2.5": {EXPERTS: INT4},
    "nvidia--GLM-5.2-NVFP4": {EXPERTS: NVFP4},
    "nvidia--Gemma-4-31B-IT-NVFP4": {r"\.mlp\.": NVFP4},
    "nvidia--Qwen3-235B-A22B-NVFP4": {r"_proj(\.weight)?$": NVFP4},
    "nvidia--Qwen3.6-27B-NVFP4": {r"\.mlp\.|lm_head": NVFP4, r"_proj(_qkv|_z)?\.weight$": 1},
    "openai--gpt-oss-20b": {EXPERTS: MXFP4},
    "zai-org--GLM-5.2-FP8": LAYERS,
}
# These name their authors' own code, which is a copy of this model's.
MODEL_TYPES = {"kimi_k2": "deepseek_v3"}


def counted_bytes(folder):
    """Of the language model alone, since towers and MTP layers load only when they are used."""
    settings = json.loads((folder / "config.json").read_text())
    text = dict(settings.get("text_config", settings))
    for key in "quantization_config", "auto_map", "architectures":
        text.pop(key, None)
    kind = text.pop("model_type")
    config = transformers.AutoConfig.for_model(MODEL_TYPES.get(kind, kind), **text)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    counts = {name: each.numel() for name, each in model.named_parameters()}
    if not settings.get("tie_word_embeddings", getattr(config, "tie_word_embeddings", False)):
        counts["lm_head"] = config.vocab_size * config.hidden_size
    rules = QUANTIZED.get(folder.name, {})
    return sum(
        count * next((size for names, size in rules.items() if re.search(names, name)), 2)
        for name, count in counts.items()
    )


def run_of(folder, **options):
    args = LlmArgs.parse({"model": str(folder), "device": "cpu"})
    return dry_run(Checkpoint.open(str(folder)), args, **options)


@pytest.mark.slow
@pytest.mark.parametrize("folder", [path.parent for path in PUBLISHED], ids=lambda path: path.name)
def test_a_published_config_has_a_native_target_and_its_true_size(folder):
    run = run_of(folder, is_config_only=True)
    assert run.target and run.least_bytes <= run.weight_bytes
    # The count leaves out that routers and vectors are float32, and the scale that each packed row has.
    assert run.weight_bytes == pytest.approx(counted_bytes(folder), rel=0.005)


@pytest.mark.parametrize("toy", TOYS)
def test_the_settings_alone_give_the_size_that_the_tensors_give(toy):
    assert run_of(FILES / toy, is_config_only=True).weight_bytes == run_of(FILES / toy).weight_bytes
