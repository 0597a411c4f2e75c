import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tailrace import LLM
from tailrace.checkpoint import Checkpoint, resolve_tokenizer
from tailrace.checkpoint.hub import cache_root
from tailrace.errors import CheckpointError
from tests.checkpoint.mock_hub import REPO
from tests.gguf.toys import FILES, SPLIT, edited

MODEL = (FILES / "q4_0.gguf").read_bytes()
PARTS = {f"Q5_K_M/{name}": (FILES / name).read_bytes() for name in SPLIT}
OTHERS = ["toy-Q4_0_4_4.gguf", "mmproj-toy-Q4_0.gguf", "config.json", "README.md"]


@pytest.fixture
def hub(empty_hub):
    empty_hub.publish({"toy-Q4_0.gguf": MODEL} | PARTS | dict.fromkeys(OTHERS, b"x"))
    return empty_hub


@pytest.mark.parametrize(("quant", "files"), [("q4_0", {"toy-Q4_0.gguf"}), ("Q5_K_M", set(PARTS))])
def test_only_the_chosen_model_is_fetched_and_only_once(hub, quant, files):
    with LLM(f"{REPO}:{quant}") as llm:
        assert llm.generate("the dog").outputs[0].token_ids
    assert hub.downloads() == files
    hub.requests.clear()
    script = (
        "import sys; from tailrace.checkpoint import Checkpoint;"
        f"print(len(Checkpoint.open('{REPO}:{quant}').tensors()),"
        "*{'huggingface_hub.hf_api', 'gguf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["21"]
    assert hub.requests == []


@pytest.mark.parametrize(
    ("suffix", "problem"), [("", "several GGUF models"), (":Q9", "no GGUF model named 'Q9'")]
)
def test_a_choice_that_fails_lists_the_models(hub, suffix, problem):
    with pytest.raises(CheckpointError, match=f"{problem}.*has: Q5_K_M/split, toy-Q4_0, toy-Q4_0_4_4\\.$"):
        Checkpoint.open(REPO + suffix)
    assert hub.downloads() <= {"config.json"}


def test_the_only_model_needs_no_name(hub):
    hub.publish({"toy.gguf": MODEL, "mmproj-F16.gguf": b"x"})
    first = Checkpoint.open(REPO).tensors()
    assert hub.downloads() == {"toy.gguf"}
    hub.requests.clear()
    assert Checkpoint.open(REPO).tensors() == first
    assert hub.requests == []


def test_a_file_cached_by_another_tool_needs_no_network(hub):
    hf_hub_download(REPO, "toy-Q4_0.gguf", cache_dir=cache_root(), endpoint=hub.url)
    hub.requests.clear()
    assert len(Checkpoint.open(f"{REPO}:Q4_0").tensors()) == 21
    assert hub.requests == []


@pytest.mark.parametrize("draft", ["mtp-toy-Q4_0.gguf", "eagle3-toy-Q4_0.gguf"])
def test_a_cached_draft_is_not_taken_for_the_model(hub, monkeypatch, draft):
    hub.publish({"toy-Q4_0.gguf": MODEL, draft: (FILES / "q8_0.gguf").read_bytes()})
    hf_hub_download(REPO, draft, cache_dir=cache_root(), endpoint=hub.url)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="the cache is not enough"):
        patch.setenv("HF_HUB_OFFLINE", "1")
        Checkpoint.open(f"{REPO}:Q4_0")
    assert Checkpoint.open(f"{REPO}:Q4_0").tensors()["lm_head.weight"].path.name == "toy-Q4_0.gguf"


def test_a_quantization_published_later_is_found(hub):
    Checkpoint.open(f"{REPO}:Q4_0").tensors()
    hub.publish({"toy-Q4_0.gguf": MODEL, "toy-Q8_0.gguf": (FILES / "q8_0.gguf").read_bytes()})
    assert Checkpoint.open(f"{REPO}:Q8_0").tensors()["lm_head.weight"].dtype == "q8_0"


def test_a_missing_part_is_named_before_any_download(hub):
    hub.publish({name: data for name, data in PARTS.items() if "00002" not in name})
    with pytest.raises(CheckpointError, match=f"Q5_K_M/{SPLIT[1]} is not there"):
        Checkpoint.open(f"{REPO}:Q5_K_M")
    assert hub.downloads() == set()


def test_a_model_that_cannot_run_is_refused_by_its_header(hub, tmp_path):
    first = edited(tmp_path, "llama", {"general.architecture": "mamba", "split.no": 0, "split.count": 3})
    hub.publish(PARTS | {f"Q5_K_M/{SPLIT[0]}": first.read_bytes()})
    with pytest.raises(CheckpointError, match="architecture 'mamba'"):
        Checkpoint.open(REPO)
    assert hub.downloads() == set()


@pytest.mark.parametrize("knows_ranges", [True, False])
@pytest.mark.parametrize("toy", ["llama3", "phi3"])
def test_a_header_on_the_hub_reads_as_the_file_does(hub, tmp_path, toy, knows_ranges):
    """Both toys keep a part of their config in tensors. The header here takes more than one request."""
    padding = {"padding": np.zeros(2**21, np.float32)}
    path = edited(tmp_path, toy, {"general.description": "x" * 400_000}, padding)
    hub.publish({"toy.gguf": path.read_bytes()})
    hub.knows_ranges = knows_ranges
    remote, local = Checkpoint.open(REPO), Checkpoint.open(str(path))
    assert dict(remote.config) == dict(local.config)
    assert dict(remote.tokenizer_origin) == dict(local.tokenizer_origin)
    assert hub.downloads() == set() and hub.range_bytes < path.stat().st_size / 4
    for name, tensor in remote.tensors().items():
        np.testing.assert_equal(tensor.read(), local.tensors()[name].read())


@pytest.mark.parametrize("size", [3, 1000, len(MODEL) - 100])
def test_a_file_that_is_cut_short_on_the_hub_is_not_downloaded(hub, size):
    hub.publish({"toy.gguf": MODEL[:size]})
    with pytest.raises(CheckpointError, match=r"toy\.gguf is cut short"):
        Checkpoint.open(REPO)
    assert hub.downloads() == set()


def test_a_gated_header_needs_the_token(hub, monkeypatch):
    hub.token = "hf_toy"
    with pytest.raises(CheckpointError, match="the model is gated"):
        Checkpoint.open(f"{REPO}:Q4_0")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert Checkpoint.open(f"{REPO}:Q4_0").is_gguf


def test_a_tokenizer_file_spares_the_download(hub):
    hub.publish({"toy.gguf": MODEL, "tokenizer.json": b"{}"})
    assert (resolve_tokenizer(REPO) / "tokenizer.json").is_file()
    assert hub.downloads() == {"tokenizer.json"}
