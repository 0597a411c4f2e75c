import time
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.errors import InvalidRequestError
from tailrace.text import Detokenizer, Tokenizer
from tests.text.toy_tokenizers import byte_level_document, sentencepiece_document, write_tokenizer


@pytest.fixture(scope="module", params=[byte_level_document, sentencepiece_document])
def tokenizer(request, tmp_path_factory):
    return Tokenizer.load(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param()))


@pytest.fixture(scope="module")
def real(smol):
    return Tokenizer.load(smol)


def byte_ids(tokenizer, data):
    id_of = {tokenizer.token_bytes(i): i for i in range(min(tokenizer.vocab_size, 400))}
    return [id_of[bytes([byte])] for byte in data]


def token_lists(tokenizer):
    """Words, whole and cut characters, special tokens, and ids beyond the vocabulary."""
    runs = [tokenizer.encode(text, False) for text in ("Hello", " world", " ", "<s>", "🦀 щука")]
    runs += [byte_ids(tokenizer, data) for data in (b"\xf0\x9f", b"\xa6", b"\xed\xa0", "\ufffd".encode())]
    single = st.lists(st.integers(0, tokenizer.vocab_size + 3), max_size=2)
    return st.lists(st.sampled_from(runs) | single, max_size=8).map(lambda found: list(chain(*found)))


def run(stream, ids):
    return [*map(stream.push, ids), stream.finish()]


@given(data=st.data(), skip=st.booleans())
def test_joined_output_equals_the_whole_decode(tokenizer, data, skip):
    ids = data.draw(token_lists(tokenizer))
    stream = Detokenizer(tokenizer, [], skip_special_tokens=skip)
    text = "".join(run(stream, ids))
    assert text == tokenizer.decode(ids, skip)
    assert stream.decoded_length == len(text)


@given(data=st.data(), skip=st.booleans())
def test_output_is_what_it_adds_to_the_prompt(tokenizer, data, skip):
    ids = data.draw(token_lists(tokenizer))
    whole = tokenizer.decode(ids, skip)
    for cut in range(len(ids) + 1):
        before = tokenizer.decode(ids[:cut], skip)
        text = "".join(run(Detokenizer(tokenizer, ids[:cut], skip_special_tokens=skip), ids[cut:]))
        finishes_a_character = before.endswith("\ufffd") and before[:-1] + text == whole
        assert before + text == whole or finishes_a_character


def test_a_character_split_between_prompt_and_output_is_finished(tokenizer):
    ids = byte_ids(tokenizer, "a🦀b".encode())
    assert run(Detokenizer(tokenizer, ids[:3]), ids[3:]) == ["", "🦀", "b", ""]
    assert run(Detokenizer(tokenizer, ids[:3]), ids[-1:]) == ["b", ""]


def test_the_real_tokenizer_streams_whole_characters_at_any_cut(real):
    prompt = real.encode("🦀 щука")
    ids = real.encode(" 🦀 щука 🦀 щука")
    for count in range(len(ids) + 1):
        chunks = run(Detokenizer(real, prompt), ids[:count])
        assert "".join(chunks) == real.decode(ids[:count])
        assert "\ufffd" not in "".join(chunks[:-1])


@given(
    words=st.lists(st.sampled_from(["a", "b", "ab", "ba", "aa", " a", "🦀"]), max_size=10),
    stops=st.lists(st.text("ab 🦀", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
    min_tokens=st.integers(0, 4),
)
def test_stop_strings_act_as_a_search_of_the_whole_text(real, words, stops, include, min_tokens):
    ids = [token_id for word in words for token_id in real.encode(word)]
    whole = real.decode(ids)
    protected = len(real.decode(ids[:min_tokens]).rstrip("\ufffd"))
    hits = (
        (end, stop)
        for end in range(protected + 1, len(whole) + 1)
        for stop in sorted(stops, key=len, reverse=True)
        if whole[:end].endswith(stop)
    )
    end, stop = next(hits, (len(whole), None))
    stream = Detokenizer(real, [30], stop=stops, include_stop=include, min_tokens=min_tokens)
    assert "".join(run(stream, ids)) == whole[: end if include else end - len(stop or "")]
    assert stream.stop_match == stop


def test_only_a_possible_stop_string_is_held_back(real):
    stream = Detokenizer(real, [30], stop=["abc"])
    assert [stream.push(token_id) for token_id in byte_ids(real, b"xaabxab")] == [
        "x",
        "",
        "a",
        "",
        "abx",
        "",
        "",
    ]
    assert (stream.decoded_length, stream.finish(), stream.stop_match) == (7, "ab", None)


def test_an_empty_stop_string_is_refused(real):
    with pytest.raises(InvalidRequestError, match="cannot be empty"):
        Detokenizer(real, [], stop=["a", ""])


@pytest.mark.parametrize("text", [b"\x80", b"\xf0", b"a", b"<s>"])
def test_a_token_costs_no_more_late_in_a_long_run(tokenizer, text):
    [token_id] = tokenizer.encode("<s>", False) if text == b"<s>" else byte_ids(tokenizer, text)
    stream = Detokenizer(tokenizer, [], stop=["aab"])
    seconds = []
    for _ in range(40):
        start = time.thread_time()
        for _ in range(500):
            stream.push(token_id)
        seconds.append(time.thread_time() - start)
    assert min(seconds[-10:]) <= 3 * max(seconds[:2])


def test_outputs_share_the_text_of_a_token(real):
    (word,) = real.encode(" water")
    _, second, third, _ = run(Detokenizer(real, [word]), [word] * 3)
    assert second == " water" and second is third
