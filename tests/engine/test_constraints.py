"""Thinking budgets and bans, first as masks over a real vocabulary and then through whole engines."""

import codecs
import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest

from tailrace import LLM, GuidedDecodingParams, InvalidRequestError, SamplingParams
from tailrace.engine.constraints import ConstraintGuide
from tailrace.engine.grammars import Guide
from tailrace.service.admission import ChatParams
from tailrace.service.constraints import ReasoningTags, constraints_of
from tailrace.service.vocabulary import VocabularyIndex
from tailrace.text import Tokenizer
from tests.support.server import save_talking_toy
from tests.support.speculation import outputs, save_predicting_toy
from tests.text.toy_harmony import write_harmony_tokenizer

SIZE = 49152
THINK = ReasoningTags("<think>", "</think>", False, "\n</think>\n\n")
OPEN = dataclasses.replace(THINK, is_open=True)
SPECIAL = ReasoningTags("<repo_name>", "<file_sep>", False, "<file_sep>Answer:")
THEN_DIGITS = 'start: thought "\\n\\n" /[0-9]{3}/\nthought[lazy]: /(?s:.*)/ "</think>"'


@pytest.fixture(scope="module")
def tokenizer(smol):
    return Tokenizer.load(smol)


@pytest.fixture(scope="module")
def index(tokenizer):
    backend = SimpleNamespace(info=SimpleNamespace(vocab_size=SIZE))
    model = SimpleNamespace(
        backend=backend, tokenizer=tokenizer, harmony=None, suppressed_token_ids=frozenset()
    )
    return VocabularyIndex(model, [2])


def guide_of(index, tags=None, grammar=None, **settings):
    constraints = constraints_of(SamplingParams(max_tokens=None, **settings), tags, index)
    return ConstraintGuide(constraints, grammar and Guide(index.grammars.compile(grammar), 0), 0)


def allowed_by(mask):
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").view(bool)


def any_spelling(index, text, draws):
    rest, tokens = text.encode(), []
    while rest:
        piece = draws.choice([rest[:n] for n in range(1, len(rest) + 1) if rest[:n] in index.ids_by_piece])
        tokens.append(index.ids_by_piece[piece][0])
        rest = rest[len(piece) :]
    return tokens


def written(guide, wishes):
    """The output of a model that writes the next of `wishes` wherever it may, and else the first token."""
    tokens = []
    for wish in wishes:
        allowed = allowed_by(guide.mask_after(tokens))
        tokens.append(wish if allowed[wish] else int(allowed.argmax()))
    return tokens


def text_of(index, tokens):
    return b"".join(index.vocabulary.pieces[token] for token in tokens)


@pytest.mark.parametrize("tags", [THINK, OPEN, SPECIAL], ids=["spelled", "open", "special"])
def test_reasoning_is_closed_at_the_first_whole_character_after_its_budget(index, tags):
    for seed in range(60):
        draws = random.Random(seed)
        budget, opener = draws.randrange(12), draws.choice(["", "\n"]) + tags.opener
        start = [] if tags.is_open else any_spelling(index, opener, draws)
        thought = any_spelling(
            index, "".join(draws.choices(["so ", "é", "語", "🦀", "\n", "龘"], k=40)), draws
        )
        tokens = written(guide_of(index, tags, thinking_token_budget=budget), start + thought)

        closing, cut = list(index.spell(tags.closing)), len(start) + budget
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(text_of(index, tokens[:cut]))
        assert tokens[:cut] == (start + thought)[:cut]
        while decoder.getstate()[0]:
            decoder.decode(text_of(index, [tokens[cut]]))
            cut += 1
        assert cut <= len(start) + budget + 3
        assert tokens[cut:] == closing + (start + thought)[cut + len(closing) :]


@pytest.mark.parametrize("text", ["<think>a</think>", "No <think>", "<thing>", "<think></think><think>"])
def test_an_answer_is_never_cut(index, text):
    for seed in range(20):
        wishes = any_spelling(index, text + " and so on" * 12, random.Random(seed))
        assert written(guide_of(index, THINK, thinking_token_budget=10), wishes) == wishes


def test_a_closer_that_is_begun_is_only_finished(index, tokenizer):
    wishes = tokenizer.encode("Done.\n</think") + tokenizer.encode(" x") * 5
    tokens = written(guide_of(index, OPEN, thinking_token_budget=len(wishes) - 5), wishes)
    assert text_of(index, tokens).startswith(b"Done.\n</think>\n\n x")


def test_a_closing_is_spelled_exactly_by_a_tokenizer_that_adds_a_space(index, tokenizer, monkeypatch):
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: encode(" " + text, **options))
    tokens = index.spell(SPECIAL.closing)
    assert text_of(index, tokens) == SPECIAL.closing.encode() and tokens[0] == encode(SPECIAL.closer)[0]


def test_a_budget_alone_needs_masks_only_around_its_end(index, tokenizer):
    guide, [word] = guide_of(index, OPEN, thinking_token_budget=20), tokenizer.encode(" x")
    tokens = [word] * 20 + list(index.spell(OPEN.closing)) + [word] * 10
    masked = []
    for position in range(len(tokens)):
        if guide.needs_mask(tokens[: max(0, position - 1)], position):  # One token is still in flight.
            masked.append(position)
            last = guide.mask_after(tokens[:position])
    assert masked == list(range(20, len(tokens) - 9)) and allowed_by(last).all()


def test_masks_after_draft_tokens_are_those_of_single_steps(index):
    for seed in range(10):
        draws = random.Random(seed)
        settings = {"thinking_token_budget": draws.randrange(8), "bad": ["ab", "b é"], "grammar": THEN_DIGITS}
        wishes = any_spelling(index, "".join(draws.choices(["a", "b", " ", "é", "🦀"], k=40)), draws)
        tokens = written(guide_of(index, OPEN, **settings), wishes[: settings["thinking_token_budget"] + 8])
        stepping, known = guide_of(index, OPEN, **settings), draws.randrange(len(tokens))
        steps = [stepping.mask_after(tokens[:count]) for count in range(known, len(tokens) + 1)]
        assert guide_of(index, OPEN, **settings).mask_after(tokens[:known], tokens[known:]) == b"".join(steps)


def test_a_bad_word_is_banned_in_every_spelling_and_nothing_else_is(index, tokenizer):
    for seed in range(40):
        draws = random.Random(seed)
        word = draws.choice(["Paris", "New York", "日本語", " cat"])
        before = tokenizer.encode("It is:")
        spelling = any_spelling(index, draws.choice(["", " "]) + word.lstrip(), draws)
        tokens = written(guide_of(index, bad=[word]), before + spelling)
        assert tokens[:-1] == before + spelling[:-1] and tokens[-1] != spelling[-1]
    wishes = tokenizer.encode("New Jersey has a category of York")
    assert written(guide_of(index, bad=["New York", "cat"]), wishes) == wishes


def test_bad_sequences_look_only_at_the_output(index):
    constraints = constraints_of(SamplingParams(bad_token_ids=[9, [5, 6], [4, 5, 7]]), None, index)
    for prompt_length, banned in (0, [6, 7, 9]), (1, [6, 9]), (2, [9]):
        mask = ConstraintGuide(constraints, None, prompt_length).mask_after([4, 5])
        assert np.flatnonzero(~allowed_by(mask)).tolist() == banned


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("toy"))


def thinking(budget, tags=OPEN, **settings):
    settings = {"max_tokens": 40, "logprobs": 1, **settings}
    return ChatParams(thinking_token_budget=budget, reasoning=tags, **settings)


@pytest.fixture(scope="module")
def plain(toy):
    with LLM(toy, max_beam_width=2) as llm:
        yield llm


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_config": {"decoding_type": "NGram"}},
        {"engine_process": True, "kv_cache_config": {"max_tokens": 192}, "max_seq_len": 192},
        {"backend": "mocker"},
    ],
    ids=str,
)
def test_constrained_requests_answer_together_as_they_do_alone(toy, plain, options, free_rows):
    digits = GuidedDecodingParams(grammar=THEN_DIGITS)
    params = [
        thinking(0),
        thinking(60, max_tokens=72, temperature=1, seed=1, n=3),
        thinking(7, guided_decoding=digits, bad="\n"),
        thinking(12, allowed_token_ids=[100, 101], bad_token_ids=[[100, 100, 100]]),
        thinking(3, THINK),
        thinking(None),
    ]
    prompts = ["one two three " * 4] * len(params)
    with LLM(toy, **options) as llm:
        together = outputs(llm, prompts, params)
        stats = llm._service.metrics.engine
        assert stats.accepted or "speculative_config" not in options
        if "kv_cache_config" in options:
            # Whether requests overlap depends on timing, but these choices start together, and need 9 blocks.
            assert outputs(llm, prompts[:1], params[1]) == together[1:4]
            assert llm._service.metrics.engine.preemptions > stats.preemptions
        same_bits = llm if "backend" in options else plain
        assert together == [each for one in params for each in outputs(same_bits, prompts[:1], one)]
    at_once, *choices, guided, few, never_opened, unlimited = together
    closing = plain.tokenizer.encode(OPEN.closing)
    assert at_once[0][: len(closing)] == closing
    assert [tokens[60 : 60 + len(closing)] for tokens, *_ in choices] == [closing] * 3
    assert guided[1].partition("</think>\n\n")[2].isdigit() and guided[3] == "stop"
    assert few[0][12 : 12 + len(closing)] == closing
    assert set(few[0][:12] + few[0][12 + len(closing) :]) <= {100, 101} and "100, 100, 100" not in str(few[0])
    assert never_opened == unlimited


@pytest.mark.parametrize(
    ("settings", "param", "message"),
    [
        ({"allowed_token_ids": [5], "bad_token_ids": [5]}, "allowed_token_ids", "'bad_token_ids'"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids", "before 'min_tokens'"),
        ({"allowed_token_ids": [SIZE]}, "allowed_token_ids", "not a token id"),
        ({"bad_token_ids": [[1, SIZE]]}, "bad_token_ids", "not a token id"),
        ({"bad": "a", "guided_decoding": GuidedDecodingParams(regex="a")}, "bad", "may start with"),
        ({"bad": "Rome", "guided_decoding": GuidedDecodingParams(regex="Rome")}, "bad", "format allows"),
        ({"allowed_token_ids": [5], "bad_token_ids": [[5, 5]]}, "allowed_token_ids", "No token"),
        ({"use_beam_search": True, "thinking_token_budget": 1}, "thinking_token_budget", "use_beam_search"),
    ],
    ids=str,
)
def test_a_request_that_cannot_be_met_is_refused_by_name(plain, settings, param, message):
    with pytest.raises(InvalidRequestError, match=message) as caught:
        plain.generate("Hello", ChatParams(reasoning=OPEN, **settings))
    assert caught.value.param == param


def test_an_mtp_layer_drafts_again_after_a_budget_is_spent(tmp_path, free_rows):
    folder = save_predicting_toy(tmp_path, "deepseek_v3", vocab_size=write_harmony_tokenizer(tmp_path))
    params, drafted = thinking(10, max_tokens=60, ignore_eos=True), []
    with LLM(folder, speculative_config=None) as llm:
        expected = outputs(llm, [[5, 6, 7]], params)
    with LLM(folder, speculative_config={"decoding_type": "MTP"}) as llm:
        for max_tokens in 40, 60:
            before = llm._service.metrics.engine.drafted
            found = outputs(llm, [[5, 6, 7]], dataclasses.replace(params, max_tokens=max_tokens))
            drafted.append(llm._service.metrics.engine.drafted - before)
    assert found == expected and OPEN.closing in found[0][1]
    assert 0 < drafted[0] < drafted[1]


def test_a_budget_without_reasoning_changes_nothing(plain):
    budgeted = SamplingParams(thinking_token_budget=0)
    assert outputs(plain, ["Hello"], budgeted) == outputs(plain, ["Hello"], SamplingParams())


def test_a_real_model_finds_no_other_way_to_a_bad_word(smol):
    with LLM(smol) as llm:
        params = [SamplingParams(max_tokens=6, bad=bad) for bad in (None, "Paris")]
        free, banned = llm.generate(["The capital of France is the city of"] * 2, params)
    assert "Paris" in free.outputs[0].text and "Paris" not in banned.outputs[0].text


def test_truncating_to_what_fits_leaves_room_for_the_output(toy):
    prompt = list(range(100, 200))
    with LLM(toy, max_seq_len=64) as llm:
        for max_tokens, kept in (10, 54), (None, 63):
            params = SamplingParams(max_tokens=max_tokens, truncate_prompt_tokens=-1)
            assert list(llm.generate(prompt, params).prompt_token_ids) == prompt[-kept:]
        assert llm.generate(prompt[:5], SamplingParams(truncate_prompt_tokens=-1)).truncated_tokens == 0
        with pytest.raises(InvalidRequestError, match="maximum context length"):
            llm.generate(prompt, SamplingParams(max_tokens=64, truncate_prompt_tokens=-1))
