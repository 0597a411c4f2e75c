"""Which file a model's name leads to."""

import shutil

import pytest

from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.gguf.file_names import choose_model
from tailrace.errors import CheckpointError
from tests.gguf.toys import FILES, SPLIT, save_source

NAMES = [
    *("m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m-Q4_0-imat.gguf", "m.Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"),
    *("m-BF16.gguf", "m_f16.GGUF", "mmproj-F16.gguf", "._m-BF16.gguf", "m.imatrix.gguf", "../m-Q2_K.gguf"),
    *("m-q6_k.gguf", "m-q6_k-00001-of-00002.gguf", "m-q6_k-00002-of-00002.gguf", "m-Q3_K_S-v2.gguf"),
    *("Q5_K_M/m-00001-of-00002.gguf", "Q5_K_M/m-00002-of-00002.gguf", "m-Q8_0.gguf", "draft-Q8_0.gguf"),
]


def files_of(model):
    return {tensor.path.name for tensor in Checkpoint.open(str(model)).tensors().values()}


def copy(folder, *names):
    for name in names:
        shutil.copy(FILES / name, folder)
    return folder


@pytest.mark.parametrize(
    ("quant", "name"),
    [
        ("q4_0", "m-Q4_0.gguf"),
        ("Q4_0_4_4", "m-Q4_0_4_4.gguf"),
        ("Q4_K_M", "m.Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("F16", "m_f16.GGUF"),
        ("bf16", "m-BF16.gguf"),
        ("Q6_K", "m-q6_k.gguf"),
        ("Q3_K_S", "m-Q3_K_S-v2.gguf"),
        ("Q5_K_M", "Q5_K_M/m-00001-of-00002.gguf"),
        ("m-Q8_0", "m-Q8_0.gguf"),
        ("draft-Q8_0.gguf", "draft-Q8_0.gguf"),
    ],
)
def test_a_quantization_picks_its_file(quant, name):
    assert choose_model("repo", NAMES, quant) == name


@pytest.mark.parametrize(
    ("quant", "problem"), [("Q8_0", "several"), ("Q4_K", "no"), ("Q2_K", "no"), (".*", "no")]
)
def test_a_quantization_must_pick_one(quant, problem):
    with pytest.raises(CheckpointError, match=f"repo has {problem} GGUF model.*It has: .*m-Q4_0, "):
        choose_model("repo", NAMES, quant)


COMPANIONS = [
    *(f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "mmproj", "imatrix")),
    *("MTP/mtp-m-Q8_0.gguf", "m-eagle3-Q8_0.gguf", "m-Q8_0-imatrix.gguf", "m.MMPROJ-Q8_0.gguf"),
    "mtp-m-Q8_0-00001-of-00002.gguf",
]


@pytest.mark.parametrize("quant", ["Q8_0", None])
@pytest.mark.parametrize(
    "model",
    ["m-Q8_0.gguf", "m-Q8_0-v2.gguf", "m-MTP-Q8_0.gguf", "m-imatrix-Q8_0.gguf", "mtp-builds/m-Q8_0.gguf"],
)
def test_drafts_and_other_companions_are_passed_over(model, quant):
    assert choose_model("repo", [*COMPANIONS, model], quant) == model


@pytest.mark.parametrize("others", [[], ["m-Q4_0.gguf"]])
@pytest.mark.parametrize("name", COMPANIONS)
def test_a_companion_is_taken_only_by_its_whole_name(name, others):
    with pytest.raises(CheckpointError, match=r"no GGUF model.*named like draft models.*whole name"):
        choose_model("repo", [name, *others], "Q8_0")
    assert choose_model("repo", [name, *others], name) == name


def test_a_draft_in_a_folder_is_not_its_model(tmp_path):
    shutil.copy(FILES / "q8_0.gguf", copy(tmp_path, "q4_0.gguf") / "eagle3-toy-Q8_0.gguf")
    assert files_of(tmp_path) == {"q4_0.gguf"}
    with pytest.raises(CheckpointError, match="no GGUF model named 'Q8_0'"):
        files_of(f"{tmp_path}:Q8_0")


def test_a_folder_gives_its_only_model_or_the_one_named(tmp_path):
    assert files_of(copy(tmp_path, *SPLIT)) == set(SPLIT)
    with pytest.raises(CheckpointError, match=r"several GGUF models.*q8_0, split"):
        files_of(copy(tmp_path, "q8_0.gguf"))
    assert files_of(f"{tmp_path}:Q8_0") == {"q8_0.gguf"}


def test_safetensors_win_unless_a_gguf_model_is_named(tmp_path):
    copy(save_source(tmp_path, "llama"), "q8_0.gguf")
    assert files_of(tmp_path) == {"model.safetensors"}
    assert files_of(f"{tmp_path}:q8_0") == {"q8_0.gguf"}


def test_a_file_is_known_by_its_content(tmp_path):
    assert files_of(shutil.copy(FILES / "q8_0.gguf", tmp_path / "sha256:0a1b")) == {"sha256:0a1b"}


def test_a_missing_file_is_not_sought_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name in ("a.gguf", "models/a.gguf", tmp_path / "nowhere/a.gguf"):
        with pytest.raises(CheckpointError, match=r"a\.gguf is missing"):
            files_of(name)


def test_a_file_has_no_revision():
    with pytest.raises(CheckpointError, match=r"Revision 'v1'.*is a file"):
        Checkpoint.open(str(FILES / "q8_0.gguf"), "v1")


def test_a_split_set_must_be_whole_and_in_order(tmp_path):
    first, second, third = (tmp_path / name for name in SPLIT)
    copy(tmp_path, SPLIT[0], SPLIT[2])
    with pytest.raises(CheckpointError, match=f"3 parts, and {SPLIT[1]} is not there"):
        files_of(third)
    second.write_bytes((FILES / SPLIT[1]).read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=f"{SPLIT[1]} is cut short"):
        files_of(first)
    shutil.copy(third, second)
    with pytest.raises(CheckpointError, match=f"{SPLIT[1]} is part 3 of 3"):
        files_of(first)
    with pytest.raises(CheckpointError, match=r"part 1 of 3.*must end in -00001-of-00003\.gguf"):
        files_of(first.rename(tmp_path / "renamed.gguf"))
