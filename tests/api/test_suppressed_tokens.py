"""A checkpoint's suppressed tokens are never generated, whatever the options and the request."""

import json

import pytest
import torch
import transformers

from tailrace import LLM, GuidedDecodingParams, InvalidRequestError, SamplingParams
from tailrace.checkpoint import Settings
from tailrace.checkpoint.gguf.vocabulary import read_generation
from tests.support.toy import save_toy

PROMPT = [5, 9, 33, 5, 9, 33, 5, 9]


def generated(model, **settings):
    output = model.generate(torch.tensor([PROMPT]), max_new_tokens=10, do_sample=False, **settings)
    return output[:, len(PROMPT) :].tolist()


def tokens(llm, prompt=PROMPT, **settings):
    return [
        each.token_ids for each in llm.generate(prompt, SamplingParams(max_tokens=10, **settings)).outputs
    ]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Its folder, the tokens that it would have chosen and now bans, and transformers' model."""
    folder = save_toy(tmp_path_factory.mktemp("suppressed"))
    free = transformers.AutoModelForCausalLM.from_pretrained(folder)
    first, *others = banned = sorted({*generated(free)[0], *generated(free, num_beams=3)[0], 33} - {2})
    file = {"eos_token_id": 2, "suppress_tokens": [*others, 10**6], "bad_words_ids": [[first], [2]]}
    (folder / "generation_config.json").write_text(json.dumps(file))
    return folder, set(banned), transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"generation_config": "auto", "speculative_config": None},
        {"speculative_config": {"decoding_type": "NGram"}},
        {"backend": "autodeploy"},
        {"engine_process": True},
    ],
    ids=str,
)
def test_as_in_transformers(toy, options, free_rows):
    folder, banned, model = toy
    with LLM(folder, skip_tokenizer_init=True, max_beam_width=3, **options) as llm:
        assert tokens(llm) == generated(model)
        assert tokens(llm, logit_bias=dict.fromkeys(banned, 100)) == generated(model)
        assert tokens(llm, use_beam_search=True, n=3) == generated(model, num_beams=3, num_return_sequences=3)
        hot = tokens(llm, n=16, seed=0, temperature=1000, repetition_penalty=0.001, ignore_eos=True)
        assert banned.isdisjoint(token for each in hot for token in each)


def test_with_a_draft_model(toy, tmp_path, free_rows):
    folder, _, model = toy
    drafts = {"decoding_type": "Draft_Target", "speculative_model": str(save_toy(tmp_path))}
    with LLM(folder, skip_tokenizer_init=True, speculative_config=drafts) as llm:
        assert tokens(llm) == generated(model)


def test_a_request_that_leaves_no_token_is_refused(toy):
    folder, banned, _ = toy
    with LLM(folder, skip_tokenizer_init=True, max_beam_width=3) as llm:
        with pytest.raises(InvalidRequestError, match="leaves no token"):
            tokens(llm, min_tokens=1, stop_token_ids=list(set(range(211)) - banned))
        with pytest.raises(InvalidRequestError, match="suppressed"):
            tokens(llm, use_beam_search=True, n=3, stop_token_ids=list(set(range(211)) - banned)[:55])


def banning(smol, folder, ids):
    folder.mkdir()
    for path in smol.iterdir():
        if path.is_file() and path.name != "generation_config.json":
            (folder / path.name).symlink_to(path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "suppress_tokens": ids}))
    return folder


@pytest.mark.parametrize("backend", ["native", "mocker"])
def test_a_grammar_spells_its_text_with_other_tokens(smol, tmp_path, backend, free_rows):
    prompt = "The capital of France is"
    choice = SamplingParams(guided_decoding=GuidedDecodingParams(choice=[" Paris, the capital"]))
    with LLM(smol, backend=backend) as llm:
        words = {*tokens(llm, prompt)[0], *llm.generate(prompt, choice).outputs[0].token_ids}
        banned = {token for token in words if len(llm.tokenizer.decode([token])) > 1} - {2}
    with LLM(banning(smol, tmp_path / "model", sorted(banned)), backend=backend) as llm:
        assert banned.isdisjoint(tokens(llm, prompt, logit_bias=dict.fromkeys(banned, 100))[0])
        (output,) = llm.generate(prompt, choice).outputs
    assert output.text == " Paris, the capital"
    assert banned and banned.isdisjoint(output.token_ids)


def test_gguf_has_a_key_for_them():
    vocabulary = {"model": "llama", "tokens": ["a", "b", "c"], "eos_token_id": 2, "suppress_tokens": (0, 1)}
    generation = read_generation(
        Settings({f"tokenizer.ggml.{key}": each for key, each in vocabulary.items()})
    )
    assert (generation.suppressed_token_ids, generation.unsupported) == ({0, 1}, ())
