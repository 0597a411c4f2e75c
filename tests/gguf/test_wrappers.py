"""The files of multimodal wrappers, against transformers on their sources and against llama.cpp's logits."""

import numpy as np
import pytest
import torch

from tests.gguf.toys import FILES
from tests.gguf.wrappers import IDS, LAST_ROWS, LOGITS, TOYS, save_source
from tests.models.test_wrappers import transformers_logprobs
from tests.support.ranks import split
from tests.support.truth import scored


@pytest.mark.parametrize("toy", TOYS)
def test_a_file_answers_as_its_source_and_as_llama_cpp(tmp_path, toy):
    with split(FILES / f"{toy}.gguf", "", dtype="float32") as llm:
        ids, (rows, tokens, ours) = scored(llm, IDS, new_tokens=1)
    assert np.abs(ours - transformers_logprobs(save_source(tmp_path, toy), ids)[rows, tokens]).max() < 1e-3
    theirs = torch.from_numpy(np.load(LOGITS)[toy]).log_softmax(-1).numpy()
    is_kept = rows >= len(IDS) - LAST_ROWS
    # llama.cpp keeps its keys and values in float16.
    assert np.abs(ours[is_kept] - theirs[rows[is_kept] - len(IDS), tokens[is_kept]]).max() < 1e-2
