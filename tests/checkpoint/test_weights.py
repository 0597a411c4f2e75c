import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import save, save_file

from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.weights import read_header
from tailrace.errors import CheckpointError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def tensors(folder):
    return Checkpoint.open(str(folder)).tensors()


def entry(begin, end, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def file_of(header, data_bytes=0):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


def write_shards(folder, shards, weight_map):
    for shard, names in shards.items():
        save_file({name: torch.ones(2) for name in names}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_values_equal_those_of_torch(folder, dtype):
    torch.manual_seed(0)
    shapes = {"matrix": (5, 3), "cube": (2, 3, 4), "scalar": (), "empty": (0, 4)}
    saved = {name: torch.randn(shape).to(getattr(torch, dtype)) for name, shape in shapes.items()}
    save_file(saved, folder / "model.safetensors", metadata={"format": "pt"})
    found = tensors(folder)
    assert {name: (ref.dtype, ref.shape) for name, ref in found.items()} == {
        n: (dtype, s) for n, s in shapes.items()
    }
    for name, tensor in saved.items():
        np.testing.assert_array_equal(found[name].read(), tensor.float().numpy(), strict=True)
    np.testing.assert_array_equal(found["matrix"].rows(1, 5).rows(1, 3).read(), saved["matrix"][2:4].float())
    with pytest.raises(IndexError, match="Rows 0:6"):
        found["matrix"].rows(0, 6)


def test_the_real_model_reads_as_safetensors_reads_it(smol):
    found, name = tensors(smol), "model.layers.7.mlp.up_proj.weight"
    with safe_open(smol / "model.safetensors", "pt") as file:
        assert set(found) == set(file.keys())
        np.testing.assert_array_equal(found[name].read(), file.get_tensor(name).float())


def test_another_type_is_listed_but_not_read(folder):
    save_file({"ids": torch.arange(3)}, folder / "model.safetensors")
    assert tensors(folder)["ids"].dtype == "I64"
    with pytest.raises(CheckpointError, match=r"'ids'.*I64"):
        tensors(folder)["ids"].read()


def test_a_file_cut_after_it_was_opened_is_noticed(folder):
    (folder / "model.safetensors").write_bytes(file_of({"a": entry(0, 8)}, 8))
    tensor = tensors(folder)["a"]
    (folder / "model.safetensors").write_bytes(file_of({"a": entry(0, 8)}, 4))
    with pytest.raises(CheckpointError, match="cut short"):
        tensor.read()


DAMAGED = {
    "cut short: it has 0 bytes": b"",
    "cut short: it has 20 bytes": file_of({"a": entry(0, 8)})[:20],
    "cut short: it has 76 bytes and needs 77": file_of({"a": entry(0, 8)}, 7),
    "not a safetensors file": b"<!DOCTYPE html><html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "damaged header: Expecting": file_of("{nope"),
    "not a JSON object": file_of([]),
    "'a' appears twice": file_of('{"a": {}, "a": {}}'),
    "at tensor 'a'.*shape": file_of({"a": entry(0, 8, shape=[-1, -2])}, 8),
    "at tensor 'a'.*data_offsets": file_of({"a": {"dtype": "F32", "shape": []}}),
    "unknown type 'F33'": file_of({"a": entry(0, 8, dtype="F33")}, 8),
    "given 4 bytes": file_of({"a": entry(0, 4)}, 4),
    "given -8 bytes": file_of({"a": entry(8, 0)}, 8),
    "'a' and 'b' overlap": file_of({"a": entry(0, 8), "b": entry(4, 12)}, 12),
    "gap before tensor 'a'": file_of({"a": entry(4, 12)}, 12),
    "3 bytes after its last tensor": file_of({"a": entry(0, 8)}, 11),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_refused_by_name(folder, message):
    (folder / "model.safetensors").write_bytes(DAMAGED[message])
    with pytest.raises(CheckpointError, match=message) as caught:
        tensors(folder)
    assert str(folder / "model.safetensors") in str(caught.value)


@given(position=st.integers(0, 130), byte=st.sampled_from(b'0148-,[]"{ F\x00\xff'))
def test_a_changed_byte_is_judged_as_safetensors_judges_it(tmp_path_factory, position, byte):
    data = bytearray(save({"a": torch.ones(2, 4), "b": torch.ones(4).half()}))
    data[position] = byte
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    path.write_bytes(data)
    try:
        expected = {name: tuple(tensor["shape"]) for name, tensor in deserialize(bytes(data))}
    except SafetensorError:
        with pytest.raises(CheckpointError):
            read_header(path)
    else:
        assert {tensor.name: tensor.shape for tensor in read_header(path)} == expected


def test_shards_are_joined(folder):
    write_shards(folder, {"1": "ab", "2": "c", "unlisted": "d"}, {"a": "1", "b": "1", "c": "2"})
    assert {name: ref.path.name for name, ref in tensors(folder).items()} == {"a": "1", "b": "1", "c": "2"}


@pytest.mark.parametrize(
    ("shards", "weight_map", "message"),
    [
        ({"1": "a"}, {"a": "1", "b": "2"}, "/2 is missing"),
        ({"1": "a", "2": "ab"}, {"a": "1", "b": "2"}, "'a' is in both"),
        ({"1": "a"}, {"a": "1", "b": "1"}, "puts tensor 'b' in 1, which does not hold it"),
        ({"1": "b", "2": "a"}, {"a": "1", "b": "2"}, "puts tensor 'a' in 1"),
        ({"1": "ab"}, {"a": "1"}, "holds tensor 'b', which .* does not list"),
        ({}, {}, "lists no tensors"),
        ({}, {"a": 1}, "'weight_map' cannot be"),
        *(({}, {"a": name}, "not a file inside") for name in ("../1", "/1", "x/../../1", "", "1\0")),
    ],
)
def test_shards_must_agree_with_their_index(folder, shards, weight_map, message):
    write_shards(folder, shards, weight_map)
    with pytest.raises(CheckpointError, match=message):
        tensors(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("README.md", "has no model.safetensors"),
        ("model.pt", "model.pt, but only"),
        ("consolidated.safetensors", "consolidated.safetensors, but only"),
    ],
)
def test_other_formats_are_refused_by_name(folder, name, message):
    (folder / name).touch()
    with pytest.raises(CheckpointError, match=message):
        tensors(folder)
