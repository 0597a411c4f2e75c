"""Files that are cut short, damaged or of another format."""

import random
import struct

import numpy as np
import pytest

from tailrace import LLM
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.gguf.header import read_header
from tailrace.errors import CheckpointError
from tailrace.text import Tokenizer
from tests.gguf.toys import FILES, edited

WHOLE = (FILES / "q4_0.gguf").read_bytes()


def overwritten(after, skip, code, *values):
    """`skip` counts from the end of the text `after`."""
    start, new = WHOLE.index(after) + len(after) + skip, struct.pack(f"<{code}", *values)
    return WHOLE[:start] + new + WHOLE[start + len(new) :]


# The record of a matrix has its rank at 0, its shape at 4, its type at 20 and its offset at 24.
MATRIX = b"blk.1.ffn_up.weight"
DAMAGE = {
    "is cut short: it has 0 bytes": b"",
    "is cut short: it ends inside its header, near key 'tokenizer.ggml.tokens'": WHOLE[
        : WHOLE.index(b"tokenizer.ggml.tokens") + 100
    ],
    "is cut short: it has 43,640 bytes and needs 44,640": WHOLE[:-1000],
    "has 64 bytes after its last tensor": WHOLE + bytes(64),
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is not a GGUF file: it starts with b'<!doctyp'": b"<!doctype html>",
    "GGML format that came before": b"tjgg" + WHOLE[4:],
    "GGUF version 1;": overwritten(b"GGUF", 0, "I", 1),
    "GGUF version 4;": overwritten(b"GGUF", 0, "I", 4),
    "big-endian": overwritten(b"GGUF", 0, "I", 3 << 24),
    "claims 1,099,511,627,776 tensors": overwritten(b"GGUF", 4, "Q", 2**40),
    "claims 1,099,511,627,776 keys": overwritten(b"GGUF", 12, "Q", 2**40),
    "claims 1,099,511,627,776 items": overwritten(b"tokenizer.ggml.tokens", 8, "Q", 2**40),
    "claims 1,099,511,627,776 bytes of text": overwritten(b"tokenizer.ggml.tokens", 16, "Q", 2**40),
    "an array holds arrays": overwritten(b"tokenizer.ggml.tokens", 4, "I", 9),
    "'llama.block_count': 77 is no type of value": overwritten(b"llama.block_count", 0, "I", 77),
    "'general.type': it appears twice": WHOLE.replace(b"general.name", b"general.type"),
    "claims 5 dimensions": overwritten(MATRIX, 0, "I", 5),
    "is empty: its shape is": overwritten(MATRIX, 4, "Q", 0),
    "rows of 48 values, which do not divide into Q4_0 blocks": overwritten(MATRIX, 4, "QQ", 48, 128),
    "has type number 999": overwritten(MATRIX, 20, "I", 999),
    "has type Q4_0_4_4": overwritten(MATRIX, 20, "I", 31),
    "is not aligned to 32 bytes": overwritten(MATRIX, 24, "Q", 8),
    "overlap": overwritten(MATRIX, 24, "Q", 32),
    "has a gap before tensor 'blk.1.ffn_up.weight'": overwritten(MATRIX, 24, "Q", 2**60),
    "'blk.0.ffn_up.weight' is in .* and again": WHOLE.replace(MATRIX, b"blk.0.ffn_up.weight"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    (path := tmp_path / "model.gguf").write_bytes(DAMAGE[message])
    with pytest.raises(CheckpointError, match=message) as caught:
        LLM(path)
    assert str(path) in str(caught.value)


def test_another_type_is_refused_by_name(tmp_path):
    with pytest.raises(CheckpointError, match=r"'token_embd\.weight'.* type F64; supported: F32, .*IQ4_NL"):
        LLM(edited(tmp_path, "q4_0", tensors={"token_embd.weight": np.zeros((70, 64))}))


def test_version_2_is_read(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(overwritten(b"GGUF", 0, "I", 2))
    assert len(Checkpoint.open(str(path)).tensors()) == 21


def test_the_alignment_is_the_files_own(tmp_path):
    path = edited(tmp_path, "qwen2", {"general.alignment": 512})
    ours, usual = (Checkpoint.open(str(file)).tensors() for file in (path, FILES / "qwen2.gguf"))
    assert all((ours[name].read() == usual[name].read()).all() for name in usual)
    with pytest.raises(CheckpointError, match=r"general\.alignment is 48, not a power of two"):
        Checkpoint.open(str(edited(tmp_path, "qwen2", {"general.alignment": 48})))


@pytest.mark.parametrize("name", ["q4_0", "llama3"])
def test_a_randomly_damaged_header_loads_within_the_file_or_is_refused(tmp_path, name):
    whole, header = (FILES / f"{name}.gguf").read_bytes(), read_header(FILES / f"{name}.gguf")
    generator, path, outcomes = random.Random(name), tmp_path / "model.gguf", set()
    for _ in range(1000):
        data = bytearray(whole)
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(header.data_start)
            noise = generator.choice([b"\0", b"\1", b"\xff" * 4, bytes(8), generator.randbytes(1)])
            data[start : start + len(noise)] = noise
        path.write_bytes(data[: generator.randrange(len(data))] if generator.random() < 0.1 else data)
        try:
            checkpoint = Checkpoint.open(str(path))
            Tokenizer.from_gguf(checkpoint.tokenizer_origin)
        except CheckpointError as error:
            assert str(path) in str(error)
            outcomes.add("refused")
        else:
            assert all(t.offset + t.nbytes <= path.stat().st_size for t in checkpoint.tensors().values())
            outcomes.add("loaded")
    assert outcomes == {"loaded", "refused"}
