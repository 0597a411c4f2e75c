"""The toys of GLM-4 MoE, MiniMax-M2, DeepSeek-V3.2 and Nemotron-H. To remake their files and logits:

python -m tests.gguf.sigmoid_moe
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.gguf.toys import FILES, _random
from tests.support.ranks import prompt
from tests.support.speculation import save_predicting_toy
from tests.support.toy import edit_config, save_toy

IDS, LAST_ROWS = prompt(60), 8
LOGITS = FILES / "sigmoid_moe_logits.npz"

_TINY = {"vocab_size": 72, "hidden_size": 16, "intermediate_size": 6, "tie_word_embeddings": False}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
_EXPERTS |= {"routed_scaling_factor": 1.5}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
_LATENT = {"num_key_value_heads": 2, "q_lora_rank": 4, "kv_lora_rank": 10, "scoring_func": "sigmoid"}
_LATENT |= {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
# llama.cpp applies a Hadamard rotation to the indexer's heads, which needs this size.
_LATENT |= {"index_head_dim": 64, "index_n_heads": 12}
# The converter takes Mamba's inner size to be a multiple of 64.
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "layer_norm_epsilon": 0.01}
_LATENT_EXPERTS = {"moe_shared_expert_intermediate_size": 6, "moe_latent_size": 8}
TOYS = {
    "glm4moe": ("glm4_moe", _TINY | _EXPERTS),
    "minimax-m2": ("minimax_m2", _TINY),
    "deepseek32": ("deepseek_v32", _TINY | _EXPERTS | _LATENT),
    "nemotron_h": ("nemotron_h", _TINY | _MAMBA | {"hybrid_override_pattern": "M-*-", "mlp_bias": True}),
    "nemotron_h_moe": (
        "nemotron_h",
        _TINY | _MAMBA | _EXPERTS | _LATENT_EXPERTS | {"hybrid_override_pattern": "*EME"},
    ),
}
WITH_MTP = ("glm4moe", "deepseek32")


def save_source(folder, toy):
    family, config = TOYS[toy]
    path = (save_predicting_toy if toy in WITH_MTP else save_toy)(
        folder, family, **config
    ) / "model.safetensors"
    save_file({name: _random(name, each) for name, each in load_file(path).items()}, path, {"format": "pt"})
    return folder


def as_published(folder, toy):
    """The converter reads the published keys, some of which transformers does not save."""
    if toy in WITH_MTP:
        return edit_config(folder, num_nextn_predict_layers=1)
    if toy == "minimax-m2":
        return edit_config(folder, scoring_func="sigmoid")
    config = TOYS[toy][1]
    saved = json.loads((folder / "config.json").read_text())
    drop = ["layers_block_type", "model_type"]  # With a model type, transformers would add its keys again.
    if toy == "nemotron_h":
        drop += [key for key in saved if "expert" in key or key in ("n_group", "topk_group")]
    pattern = config["hybrid_override_pattern"]
    return edit_config(folder, drop=drop, hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))


def main(scratch):
    from benchmarks.engines import REPOSITORY, Engines
    from tests.support.llama_cpp import PEERS, llama_cpp_source

    paths = os.pathsep.join(map(str, (llama_cpp_source(), PEERS.llama_helpers())))
    converter, logits = REPOSITORY / "benchmarks/workers/convert_slice.py", {}
    for index, toy in enumerate(TOYS):
        source, file = as_published(save_source(scratch / str(index), toy), toy), FILES / f"{toy}.gguf"
        command = [sys.executable, converter, source, "--outtype", "f32", "--outfile", file]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": paths})
        with Engines(PEERS, 1).start_llama(file, threads=1, flash_attention=False) as llama:
            llama.save_logits(IDS, scratch / "logits.npy")
        logits[toy] = np.load(scratch / "logits.npy")[-LAST_ROWS:]
    np.savez(LOGITS, **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
