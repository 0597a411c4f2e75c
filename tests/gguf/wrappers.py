"""The toys of multimodal wrappers. To remake their files and llama.cpp's logits:

python -m tests.gguf.wrappers
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.gguf.toys import FILES, _random
from tests.images.toys import save_toy
from tests.models.test_wrappers import edit_text_config
from tests.support.ranks import prompt

IDS, LAST_ROWS = prompt(100), 8
LOGITS = FILES / "wrapper_logits.npz"

_TINY = {"vocab_size": 70, "hidden_size": 16, "intermediate_size": 12, "bos_token_id": 1, "eos_token_id": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TOYS = {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe", "mistral3": "mistral3"}


def save_source(folder, toy):
    path = save_toy(folder, TOYS[toy], **_TINY) / "model.safetensors"
    # The dot keeps a stack of experts from being taken for gpt-oss's, which is MXFP4.
    tensors = {name: _random(f"{name}.", each) for name, each in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    if "qwen" in toy:  # llama.cpp does not turn a frequency that the interleaved sections leave over.
        edit_text_config(folder, rope_parameters={"rope_theta": 1e4, "mrope_section": [3, 3, 2]})
    return folder


def main(scratch):
    from benchmarks.engines import REPOSITORY, Engines
    from tests.support.llama_cpp import PEERS, llama_cpp_source

    paths = os.pathsep.join(map(str, (llama_cpp_source(), PEERS.llama_helpers())))
    converter, logits = REPOSITORY / "benchmarks/workers/convert_slice.py", {}
    for toy in TOYS:
        source, file = save_source(scratch / toy, toy), FILES / f"{toy}.gguf"
        for path in source.glob("*token*"):  # The files have no tokenizer.
            path.unlink()
        command = [sys.executable, converter, source, "--outtype", "f32", "--outfile", file]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": paths})
        with Engines(PEERS, 1).start_llama(file, threads=1, flash_attention=False) as llama:
            llama.save_logits(IDS, scratch / "logits.npy")
        logits[toy] = np.load(scratch / "logits.npy")[-LAST_ROWS:]
    np.savez(LOGITS, **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
