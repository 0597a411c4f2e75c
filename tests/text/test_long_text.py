import pytest

from tailrace.errors import OverloadedError
from tailrace.memory import budget
from tailrace.text import Tokenizer
from tailrace.text.tokenizer import encode_tail

LIMIT = 2000


@pytest.fixture(scope="module")
def tokenizer(smol):
    return Tokenizer.load(smol)


@pytest.mark.parametrize("unit", ["Some words, and 12 more.\n", "1", "🦀", "щука", "-="])
def test_the_end_of_a_long_text_has_the_ids_of_the_whole(tokenizer, unit):
    text = unit * (100_000 // len(unit))
    whole = tokenizer.encode(text)
    omitted, ids = encode_tail(tokenizer, text, True, LIMIT)
    assert omitted > 0
    assert ids[-LIMIT:] == whole[-LIMIT:]
    assert omitted + len(ids) == pytest.approx(len(whole), abs=0 if " " in unit else 20)


def test_a_long_text_that_fits_is_left_whole(tokenizer):
    text = ("-" * 500 + "\n") * 200
    whole = tokenizer.encode(text)
    assert encode_tail(tokenizer, text, True, len(whole)) == (0, whole)


def test_a_text_beyond_what_every_request_reserves_takes_the_excess_from_the_budget(tokenizer):
    text, used = "word " * 60_000, budget.used
    with budget.reserve() as others:
        others.resize(budget.limit, force=True)
        assert encode_tail(tokenizer, text[:250_000], True, 2**17)[0] == 0
        with pytest.raises(OverloadedError):
            encode_tail(tokenizer, text, True, 2**17)
    assert encode_tail(tokenizer, text, True, 2**17) == (0, tokenizer.encode(text))
    assert budget.used <= used
