"""lm-eval's own client, in an environment of its own, on two small local tasks."""

import json
import os
import subprocess

import pytest
import torch
import transformers

from tailrace.bench.stress.deployment import find_tool
from tests.support.models import SMOL
from tests.support.server import Server

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a kind of cheese", "Zürich"], "label": 0},
    {"text": "Water freezes at zero degrees", "choices": ["of freedom", "Celsius", "🦀"], "label": 1},
    {"text": "One, two, three,", "choices": ["blue", "nine hundred", "four"], "label": 2},
    {"text": "The cat sat on the", "choices": ["mat", "although", "щука"], "label": 0},
]
STOPS, NEW_TOKENS = [".", "\n"], 12
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": STOPS, "max_gen_toks": NEW_TOKENS, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


@pytest.fixture(scope="module")
def server(smol):
    """In float32, so that a small fault in the protocol's sums cannot hide behind int16's rounding."""
    with Server(SMOL, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def samples(smol, server, tmp_path_factory):
    """By task, what lm-eval logged for each question."""
    folder = tmp_path_factory.mktemp("tasks")
    (data := folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    shared |= {"test_split": "test", "doc_to_text": "text"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    url = f"http://127.0.0.1:{server.port}/v1/completions"
    client = f"model={server.model},base_url={url},tokenizer_backend=huggingface,tokenizer={smol}"
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
    run(
        *(find_tool("lm_eval", None), "--model", "local-completions", "--model_args", client),
        *("--include_path", folder, "--tasks", ",".join(TASKS), "--batch_size", "3"),
        *("--log_samples", "--output_path", folder / "out"),
        cwd=folder,
        env=os.environ | offline | {"HF_HOME": str(folder / "cache"), "NO_PROXY": "127.0.0.1"},
    )
    logs = {name: next(folder.glob(f"out/*/samples_{name}_*.jsonl")).read_text() for name in TASKS}
    rows = {name: list(map(json.loads, log.splitlines())) for name, log in logs.items()}
    assert [len(each) for each in rows.values()] == [len(QUESTIONS)] * len(TASKS)
    return rows


@pytest.fixture(scope="module")
def reference(smol):
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(smol)


def test_loglikelihoods_are_those_of_transformers(samples, reference):
    model, tokenizer = reference
    for sample in samples["choose"]:
        text = sample["doc"]["text"]
        for choice, (total, is_greedy) in zip(
            sample["doc"]["choices"], sample["filtered_resps"], strict=True
        ):
            start, ids = len(tokenizer.encode(text)), torch.tensor(tokenizer.encode(f"{text} {choice}"))
            rows = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
            assert float(total) == pytest.approx(rows.gather(1, ids[start:, None]).sum().item(), abs=1e-3)
            assert str(is_greedy) == str(rows.argmax(-1).equal(ids[start:]))


def test_generations_are_those_of_transformers(samples, reference):
    model, tokenizer = reference
    for sample in samples["write"]:
        prompt = tokenizer(sample["doc"]["text"], return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        text = tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        for stop in STOPS:
            text = text.partition(stop)[0]
        assert sample["resps"] == [[text]]
