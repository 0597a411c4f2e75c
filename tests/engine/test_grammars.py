import re
import threading

import pytest

from tailrace import LLM, EngineError, GuidedDecodingParams, InvalidRequestError, SamplingParams
from tailrace.engine import grammars
from tailrace.engine.grammars import Grammars, Guide, Vocabulary
from tailrace.text.grammar import lark_of
from tests.engine.test_same_answer import bits
from tests.support.server import save_talking_toy
from tests.support.toy import save_toy

PATTERN = r"([a-z]{2,5} ){20}\."
LETTERS = Vocabulary([b"a", b"b", b"ab", b"<end>", b"", b"<stop>"], [3, 5], [3, 5])


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("toy"))


def guided(regex=PATTERN, **settings):
    return SamplingParams(
        max_tokens=150, logprobs=1, guided_decoding=GuidedDecodingParams(regex=regex), **settings
    )


def test_masks_allow_every_spelling_and_then_every_end():
    guide = Guide(Grammars(LETTERS).compile('start: "ab"'), prompt_length=1)
    masks = [guide.mask_after(tokens) for tokens in ([1], [1, 0], [1, 0, 1])]
    assert masks == [bytes([bits, 0, 0, 0]) for bits in (0b101, 0b010, 0b101000)]


def test_a_grammar_is_lark_or_gbnf_of_bounded_size():
    def translated(text):
        return lark_of(GuidedDecodingParams(grammar=text))

    lark = '// a comment\n\n \tstart : "a"'
    assert translated(lark) == lark
    assert translated("\n" * 200_000 + 'root ::= "a"') == translated('root ::= "a"') != 'root ::= "a"'
    with pytest.raises(InvalidRequestError, match="10001 rules"):
        translated("".join(f"r{at} ::= r{at + 1}\n" for at in range(10_001)))


def test_the_latest_grammars_are_cached(monkeypatch):
    monkeypatch.setattr(grammars, "CACHED_GRAMMARS", 2)
    compile = Grammars(LETTERS).compile
    a, b, again, _ = (compile(f'start: "{text}"') for text in ("a", "b", "a", "ab"))
    assert a is again is compile('start: "a"')
    assert b is not compile('start: "b"')


def test_long_grammars_push_out_only_each_other(monkeypatch):
    monkeypatch.setattr(grammars, "CACHED_CHARACTERS", 400)
    cache, sources = Grammars(LETTERS), [f'start: "{"a" * count}"' for count in (1, 80, 81, 82, 83, 84, 200)]
    for source in sources:
        cache.compile(source)
    assert list(map(cache.has, sources)) == [True, False, True, True, True, True, False]


def test_a_slow_compilation_is_refused_and_holds_up_no_other(monkeypatch):
    build, release = Grammars._build, threading.Event()
    monkeypatch.setattr(
        Grammars, "_build", lambda self, *rest: ("b" in rest[0] and release.wait(60), build(self, *rest))[1]
    )
    compile = Grammars(LETTERS).compile
    with pytest.raises(InvalidRequestError, match=r"takes over 0\.01 s"):
        compile('start: "b"', timeout=0.01)
    assert compile('start: "a"').source == 'start: "a"'
    release.set()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"engine_process": True},
        {"kv_cache_config": {"max_tokens": 192}, "max_batch_size": 3, "max_num_tokens": 9},
    ],
    ids=str,
)
def test_guided_and_free_requests_answer_together_as_they_do_alone(toy, options):
    params = [
        guided(),
        SamplingParams(max_tokens=90, logprobs=1),
        guided(temperature=1, seed=1, n=2),
        guided("x"),
    ]
    params.append(params[1])  # in a slot that had a mask
    with LLM(toy, max_batch_size=1) as llm:
        alone = [llm.generate("Hello", each) for each in params]
    assert bits(alone[1:2]) == bits(alone[4:])
    assert all(re.fullmatch(PATTERN, each.text) for each in alone[0].outputs + alone[2].outputs)
    with LLM(toy, **options) as llm:
        assert bits(llm.generate(["Hello"] * 5, params)) == bits(alone)


def test_with_a_step_planned_ahead_the_gpus_masks_are_the_cpus(toy, tmp_path):
    """The model is cut down to the first tokens, which are single bytes, for the interpreter's sake."""
    folder = save_toy(tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    params = [guided("[a-f][0-9]x", temperature=1, seed=2), SamplingParams(max_tokens=3), guided("Q")]
    answers = []
    for device in "cpu", "cuda":
        with LLM(
            folder, toy, device=device, engine_process=False, max_batch_size=4, max_num_tokens=64
        ) as llm:
            answers.append([each.outputs[0].text for each in llm.generate([[5], [6], [7]], params)])
    assert answers[0] == answers[1]
    assert re.fullmatch("[a-f][0-9]x", answers[1][0])


def test_a_grammar_that_cannot_go_on_fails_only_its_request(toy):
    with LLM(toy) as llm:
        # The vocabulary has no token for this byte.
        stuck = llm.generate_async("Hello", guided("a\x04"))
        other = llm.generate_async("Hello", guided("ab"))
        with pytest.raises(EngineError, match=r"grammar could not go on|ruled out"):
            stuck.result()
        assert other.result().outputs[0].text == "ab"


def test_without_a_tokenizer_it_is_refused(toy):
    with (
        LLM(toy, skip_tokenizer_init=True) as llm,
        pytest.raises(InvalidRequestError, match="skip_tokenizer_init"),
    ):
        llm.generate([5], guided())


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    chain = "".join(f'r{at}: "a" r{at + 1}\n' for at in range(20_000))
    grammars = Grammars(Vocabulary([b"a", b"b", b"<end>"], [2], [2]))
    grammar = grammars.compile(f'start: r0\n{chain}r20000: "b"\n', timeout=None)
    assert Guide(grammar, 0).mask_after([0])[0] == 0b001
