"""Published checkpoints against sentence-transformers, which runs them on transformers."""

import numpy as np
import pytest

from tailrace import LLM, ContextLengthError, InvalidRequestError
from tests.support.models import EMBEDDER, RERANKER

QUERY = "How many people live in Berlin?"
LONG = "Seven swans swam over the silver lake at dawn. " * 70


@pytest.fixture(scope="module")
def embedder():
    with LLM(EMBEDDER) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker():
    with LLM(RERANKER) as llm:
        yield llm


def test_embeddings(embedder, true_embedder, texts):
    np.testing.assert_allclose(embedder.embed(texts), true_embedder.encode(texts), atol=2e-6)


@pytest.mark.parametrize(
    ("options", "least"), [({"dtype": "bfloat16"}, 0.9999), ({"quantization": "q8_0"}, 0.999)]
)
def test_narrow_weights(true_embedder, texts, options, least):
    with LLM(EMBEDDER, **options) as llm:
        assert (llm.embed(texts) * true_embedder.encode(texts)).sum(axis=1).min() >= least


def test_scores(reranker, true_reranker, texts):
    truth = true_reranker.predict([(QUERY, text) for text in texts if text])
    scores = reranker.score(QUERY, filter(None, texts))
    np.testing.assert_allclose(scores, truth, atol=1e-4)
    assert list(scores.argsort()) == list(truth.argsort())


def test_a_text_gives_the_same_bits_in_any_company(embedder, reranker, texts):
    alone = np.array([embedder.embed(text) for text in texts])
    assert np.array_equal(embedder.embed(texts * 3), np.tile(alone, (3, 1)))
    with LLM(EMBEDDER, threads=3, max_num_tokens=300, max_batch_size=2, max_queue_size=1) as other:
        assert np.array_equal(other.embed(texts), alone)
    assert list(reranker.score(QUERY, texts)) == [reranker.score(QUERY, [text])[0] for text in texts]


def test_long_texts_are_cut_only_on_request(embedder, true_embedder):
    with pytest.raises(ContextLengthError, match=r"256 tokens.*item 1"):
        embedder.embed(["short", LONG])
    np.testing.assert_allclose(
        embedder.embed(LONG, truncate_prompt_tokens=-1), true_embedder.encode(LONG), atol=2e-6
    )


@pytest.mark.parametrize("pair", [(QUERY, LONG), (LONG, QUERY), (LONG, LONG[:-300]), (LONG, LONG)])
def test_a_long_pair_is_cut_as_transformers_cuts_it(reranker, true_reranker, pair):
    (score,) = reranker.score(pair[0], [pair[1]], truncate_prompt_tokens=-1)
    assert score == pytest.approx(true_reranker.predict([pair])[0], abs=1e-4)


def test_decoding(reranker, true_reranker, texts):
    for text in texts:
        ids = reranker.tokenizer.encode(text)
        assert ids == true_reranker.tokenizer(text)["input_ids"]
        assert reranker.tokenizer.decode(ids) == true_reranker.tokenizer.decode(ids, skip_special_tokens=True)


def test_each_model_keeps_to_its_task(embedder, reranker):
    for call, message in [
        (lambda: embedder.generate("Hello"), "cannot generate: it makes embeddings"),
        (lambda: embedder.generate([1, 2]), "cannot generate"),
        (lambda: embedder.chat([{"role": "user", "content": "Hello"}]), "cannot generate"),
        (lambda: embedder.score("a", ["b"]), "cannot rerank"),
        (lambda: reranker.embed("a"), "cannot embed"),
        (lambda: reranker.score("a", "b"), "list of strings"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            call()
    assert embedder.embed([]).shape == (0, 384)
