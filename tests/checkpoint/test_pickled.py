"""Files of `torch.save`, read without torch."""

import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from tailrace import CheckpointError
from tailrace.checkpoint import unpickling
from tailrace.checkpoint.pickled import read_pickled

either_format = pytest.mark.parametrize("is_zip", [True, False])


def save(tmp_path, state, is_zip=True, **options):
    torch.save(
        state, path := tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip, **options
    )
    return path


@either_format
@pytest.mark.parametrize("protocol", [2, 4])
def test_each_tensor_has_its_values(tmp_path, is_zip, protocol):
    whole = torch.randn(6, 8)
    state = torch.nn.Linear(3, 2).state_dict() | {
        "bfloat16": whole.bfloat16(),
        "parameter": torch.nn.Parameter(whole.half()),
        "rows": whole[2:4],
        "transposed": whole.T,
        "column": whole[1:, 3],
        "expanded": whole[0].expand(1, -1),
        "scalar": whole[1, 1],
        "empty": whole[:0],
    }
    path = save(tmp_path, state | {"step": 7}, is_zip, pickle_protocol=protocol)
    found = {tensor.name: tensor.read() for tensor in read_pickled(path)}
    assert found.keys() == state.keys()
    for name, tensor in state.items():
        np.testing.assert_array_equal(found[name], tensor.detach().float().numpy(), strict=True)


def test_fp8(tmp_path):
    codes = torch.randn(4, 4).to(torch.float8_e4m3fn)[1:]
    (tensor,) = read_pickled(save(tmp_path, {"a": codes}))
    assert tensor.dtype == "F8_E4M3" and np.array_equal(tensor.stored(), codes.view(torch.uint8))


def test_torch_is_not_imported(tmp_path):
    code = (
        "import pathlib, sys; from tailrace.checkpoint.pickled import read_pickled;"
        "print(len(read_pickled(pathlib.Path(sys.argv[1]))), 'torch' in sys.modules)"
    )
    path = save(tmp_path, {"a": torch.ones(2)})
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "1 False\n"


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@either_format
def test_no_code_runs(tmp_path, is_zip):
    path = save(tmp_path, {"a": torch.ones(2), "trap": Trap(tmp_path / "ran")}, is_zip)
    with pytest.raises(CheckpointError, match=r"asks for '\w+\.mkdir'"):
        read_pickled(path)
    path.write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    with pytest.raises(CheckpointError, match="mkdir"):
        read_pickled(path)
    assert not (tmp_path / "ran").exists()


@either_format
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, is_zip):
    path = save(tmp_path, {"a": torch.ones(20), "b": torch.ones(3, 3)}, is_zip)
    data = path.read_bytes()
    for size in range(0, len(data), 13):
        path.write_bytes(data[:size])
        with pytest.raises(CheckpointError, match="cut short"):
            read_pickled(path)


def test_other_faults(tmp_path):
    with pytest.raises(CheckpointError, match="not a state_dict"):
        read_pickled(save(tmp_path, {"model": {"a": torch.ones(2)}}))
    with pytest.raises(CheckpointError, match="larger than its storage"):
        read_pickled(save(tmp_path, {"a": torch.ones(1).expand(10**6, 10**6)}))
    square = torch.ones(64, 64)
    with pytest.raises(CheckpointError, match="transposed tensors overlap"):
        read_pickled(save(tmp_path, {str(at): square.T[at:] for at in range(9)}))
    tied = read_pickled(save(tmp_path, {str(at): square.T for at in range(9)}))
    assert [each.name for each in tied] == list("012345678") and tied[0].data is tied[8].data


# A tuple of two copies of itself, 60 times over. It takes 300 bytes, and years to hash or to print.
DOUBLED = b")" + b"q\0h\0\x86" * 60


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (b"}r\xff\xff\xff\x7f", "no tensors"),
        (b"\x96" + (2**40).to_bytes(8, "little"), "expected"),
        (b"}" + DOUBLED + b"Ns", "key"),
        (b"})" + b"\x85" * 9000 + b"Ns", "key"),
        (b"(Nctorch\nFloatStorage\n" + DOUBLED + b"NNtQ", "key"),
        (b"ccollections\nOrderedDict\n]" + DOUBLED + b"N\x86a\x85R", "key"),
        (b"\x8f", "no opcode EMPTY_SET"),
        (b"}" * 10_002, "too long"),
    ],
    ids=["memo", "length", "hash", "depth", "storage", "pairs", "set", "many"],
)
def test_a_small_pickle_cannot_take_much_memory_or_time(tmp_path, monkeypatch, program, cause):
    monkeypatch.setattr(unpickling, "MOST_OPCODES", 10_000)
    with zipfile.ZipFile(path := tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + program + b".")
    with pytest.raises(CheckpointError, match=f"pytorch_model.bin .*{cause}"):
        read_pickled(path)
