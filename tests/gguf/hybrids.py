"""The toys of Qwen's hybrids, each with an MTP layer. To remake their files and llama.cpp's logits:

python -m tests.gguf.hybrids
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.gguf.toys import FILES, _random
from tests.models.test_hybrids import save_with_mtp
from tests.support.ranks import prompt
from tests.support.speculation import save_predicting_toy

IDS, LAST_ROWS = prompt(60), 8
LOGITS = FILES / "hybrid_logits.npz"

# llama.cpp needs keys and values of one size. With three key heads, two ranks hold a part of a round each.
_TINY = {"vocab_size": 70, "hidden_size": 16, "intermediate_size": 12, "tie_word_embeddings": False}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 12}
_TINY |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 6}
_QWEN4 = {"hc_count": 2, "hc_lowrank": 4, "indexer_head_dim": 6, "ple_layer_ids": []}
TOYS = {
    "qwen3next": ("qwen3_next", _TINY | _EXPERTS),
    "qwen35": ("qwen3_5", _TINY | {"linear_num_key_heads": 3, "linear_num_value_heads": 9}),
    "qwen35moe": ("qwen3_5_moe", _TINY | _EXPERTS),
    "qwen4exp-mtp": ("qwen4_exp", _TINY | _EXPERTS | _QWEN4),
}
_OPTIONS = {"qwen35": ["--fuse-qkv"], "qwen35moe": ["--fuse-gate-up-exps"]}


def save_source(folder, toy):
    family, config = TOYS[toy]
    save = save_predicting_toy if family == "qwen4_exp" else save_with_mtp
    path = save(folder, family, **config) / "model.safetensors"
    save_file({name: _random(name, each) for name, each in load_file(path).items()}, path, {"format": "pt"})
    return folder


def main(scratch):
    from benchmarks.engines import REPOSITORY, Engines
    from tests.support.llama_cpp import PEERS, llama_cpp_source
    from tests.support.toy import edit_config

    paths = os.pathsep.join(map(str, (llama_cpp_source(), PEERS.llama_helpers())))
    converter, logits = REPOSITORY / "benchmarks/workers/convert_slice.py", {}
    for toy in TOYS:
        source, file = (
            edit_config(save_source(scratch / toy, toy), mtp_num_hidden_layers=1),
            FILES / f"{toy}.gguf",
        )
        command = [sys.executable, converter, source, "--outtype", "f32", "--outfile", file]
        subprocess.run(command + _OPTIONS.get(toy, []), check=True, env=os.environ | {"PYTHONPATH": paths})
        with Engines(PEERS, 1).start_llama(file, threads=1, flash_attention=False) as llama:
            llama.save_logits(IDS, scratch / "logits.npy")
        logits[toy] = np.load(scratch / "logits.npy")[-LAST_ROWS:]
    np.savez(LOGITS, **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
