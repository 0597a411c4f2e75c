"""A damaged file is read, or refused with an error of ours."""

import json
from collections import Counter

import pytest

from tailrace import LLM, TailraceError
from tailrace.batch.rows import read_rows as read_batch
from tailrace.bench.datasets import read_rows as read_dataset
from tailrace.cli.yaml_options import read_file
from tailrace.server.options import ServeArgs
from tests.fuzz.mutations import damaged_bytes, damaged_trees
from tests.support.batches import row
from tests.support.toy import save_toy

OPTIONS = {
    "model": "a",
    "port": 1,
    "allowed_hosts": ["a"],
    "kv_cache_config": {"max_tokens": 64, "dtype": "int8"},
}
OPTIONS |= {"speculative_config": {"decoding_type": "NGram"}, "models": ["b", {"model": "c", "threads": 1}]}
YAML = b"""model: a
kv_cache_config: &k
  max_tokens: 64
models:
  - b
  - {model: c, kv_cache_config: *k}
"""
DATASET = {"task_id": 1, "input_ids": [1, 2], "prompt": "a", "output_tokens": 3}


def read_options(path):
    ServeArgs.parse(read_file(ServeArgs, str(path))).specs()


def outcomes_of(read, path, contents):
    outcomes = Counter()
    for data in contents:
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        try:
            read(path)
            outcomes["read"] += 1
        except TailraceError:
            outcomes["refused"] += 1
        except Exception as error:
            pytest.fail(f"{error!r} for {data!r:.3000}")
    return outcomes.keys()


@pytest.mark.parametrize(
    ("read", "tree", "text"),
    [(read_options, OPTIONS, YAML), (read_dataset, DATASET, None), (read_batch, row("a", model="m"), None)],
    ids=["options", "dataset", "batch"],
)
def test_a_users_file(tmp_path, read, tree, text):
    contents = *damaged_bytes(text or json.dumps(tree).encode(), 500), *damaged_trees(tree, 300)
    assert outcomes_of(read, tmp_path / "file", contents) == {"read", "refused"}


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "gemma3"])
def test_a_models_config(tmp_path, family):
    def load(_):
        options = {"modeling_v2": "require", "max_seq_len": 64, "max_batch_size": 1, "threads": 1}
        with LLM(folder, skip_tokenizer_init=True, **options) as llm:
            llm.generate([1, 2, 3], use_tqdm=False)

    path = (folder := save_toy(tmp_path, family)) / "config.json"
    assert outcomes_of(load, path, damaged_trees(json.loads(path.read_text()), 100)) == {"read", "refused"}
