"""Gemma 4's files, against transformers on their sources and against llama.cpp's logits."""

import numpy as np
import pytest
import torch

from tailrace import CheckpointError
from tailrace.checkpoint import Checkpoint
from tests.gguf.gemma4 import IDS, LAST_ROWS, LOGITS, TOYS, save_source
from tests.gguf.test_families import answers, stored
from tests.gguf.toys import FILES, edited
from tests.support.ranks import split
from tests.support.truth import scored, transformers_logprobs


@pytest.mark.parametrize("toy", TOYS)
def test_a_file_answers_as_its_source_and_as_llama_cpp(tmp_path, toy):
    with split(FILES / f"{toy}.gguf", "", dtype="float32") as llm:
        ids, (rows, tokens, ours) = scored(llm, IDS, new_tokens=1)
    assert np.abs(ours - transformers_logprobs(save_source(tmp_path, toy), ids)[rows, tokens]).max() < 1e-3
    theirs = torch.from_numpy(np.load(LOGITS)[toy]).log_softmax(-1).numpy()
    is_kept = rows >= len(IDS) - LAST_ROWS
    # llama.cpp keeps its keys and values in float16, and so its table of GELU's values.
    assert np.abs(ours[is_kept] - theirs[rows[is_kept] - len(IDS), tokens[is_kept]]).max() < 1e-2


def test_older_files_keep_unused_projections_in_the_layers_that_share_kv(tmp_path):
    tensors = stored("gemma4-edge")
    q, k, v = np.split(tensors["blk.0.attn_qkv.weight"], 3)
    changes = {"0.attn_qkv": None, "0.attn_q": q, "0.attn_k": k, "0.attn_v": v}
    changes |= {"2.attn_k": k, "2.attn_v": v, "2.attn_k_norm": tensors["blk.0.attn_k_norm.weight"]}
    older = edited(
        tmp_path, "gemma4-edge", {}, {f"blk.{name}.weight": each for name, each in changes.items()}
    )
    np.testing.assert_equal(answers(older), answers(FILES / "gemma4-edge.gguf"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("feed_forward_length", [12, 12, 24, 36], r"feed_forward_length to \[12, 12, 24, 36\]"),
        ("attention.head_count_kv", [2], "has 1 entries for 4 layers"),
        ("attention.shared_kv_layers", 4, "shared_kv_layers to 4"),
        ("attention.sliding_window", None, "lacks the key 'gemma4.attention.sliding_window'"),
        ("rope.dimension_count_swa", 4, "dimension_count_swa to 4"),
    ],
)
def test_a_key_is_refused_by_name(tmp_path, key, value, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(edited(tmp_path, "gemma4-edge", {f"gemma4.{key}": value})))
