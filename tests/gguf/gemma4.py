"""The toys of Gemma 4. To remake their files and llama.cpp's logits:

python -m tests.gguf.gemma4
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.gguf.toys import FILES, _random
from tests.models.test_gemma4 import save_published
from tests.support.ranks import prompt

IDS, LAST_ROWS = prompt(60), 8
LOGITS = FILES / "gemma4_logits.npz"

_TINY = {"vocab_size": 70, "hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2}
_TINY |= {"head_dim": 8, "global_head_dim": 16}
# llama.cpp takes shared KV from the two layers before the first that shares, as the published models do.
_EDGE = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_EDGE |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 70, "num_global_key_value_heads": None}
TOYS = {
    "gemma4-edge": ("E2B", _TINY | _EDGE),
    "gemma4-moe": ("26B-A4B", _TINY | {"moe_intermediate_size": 6}),
}
_OPTIONS = {"gemma4-edge": ["--fuse-qkv"]}


def save_source(folder, toy):
    form, config = TOYS[toy]
    path = save_published(folder, form, **config) / "model.safetensors"
    # Under their own names, the stacks of experts would pass for gpt-oss's.
    tensors = {name: _random(f"{name}.", each) for name, each in load_file(path).items()}
    for name in tensors:
        if name.endswith("layer_scalar"):
            tensors[name] += 1
    save_file(tensors, path, {"format": "pt"})
    return folder


def main(scratch):
    from benchmarks.engines import REPOSITORY, Engines
    from tests.support.llama_cpp import PEERS, llama_cpp_source

    paths = os.pathsep.join(map(str, (llama_cpp_source(), PEERS.llama_helpers())))
    converter, logits = REPOSITORY / "benchmarks/workers/convert_slice.py", {}
    for toy in TOYS:
        source, file = save_source(scratch / toy, toy), FILES / f"{toy}.gguf"
        command = [sys.executable, converter, source, "--outtype", "f32", "--outfile", file]
        subprocess.run(command + _OPTIONS.get(toy, []), check=True, env=os.environ | {"PYTHONPATH": paths})
        with Engines(PEERS, 1).start_llama(file, threads=1, flash_attention=False) as llama:
            llama.save_logits(IDS, scratch / "logits.npy")
        logits[toy] = np.load(scratch / "logits.npy")[-LAST_ROWS:]
    np.savez(LOGITS, **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
