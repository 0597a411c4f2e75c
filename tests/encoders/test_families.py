"""RoBERTa, ModernBERT and Qwen3, against sentence-transformers."""

import json

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tailrace import LLM, CheckpointError, InvalidRequestError, SamplingParams, TailraceError
from tests.encoders import toys
from tests.encoders.toys import QUERY, TEXTS, save
from tests.support.server import Server
from tests.support.toy import edit_config

PAIRS = [(QUERY, text) for text in TEXTS]
CLASSIFIER = "ForSequenceClassification"
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)


def assert_close(ours, truth):
    np.testing.assert_allclose(ours, truth, atol=2e-5, rtol=2e-5)


def check_scores(folder, truth=None, **options):
    with LLM(folder, **options) as llm:
        scores = llm.score(QUERY, TEXTS)
        assert_close(scores, CrossEncoder(str(folder)).predict(PAIRS) if truth is None else truth)
        assert [llm.score(QUERY, [text])[0] for text in TEXTS] == scores.tolist()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return toys.qwen3_embedding(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return toys.qwen3_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.mark.parametrize(
    ("family", "head", "changes"),
    [
        ("XLMRoberta", "Model", {}),
        ("Roberta", "ForMaskedLM", {}),
        ("ModernBert", "Model", {}),
        ("ModernBert", "ForMaskedLM", BIASES | {"hidden_activation": "silu"}),
    ],
)
def test_embeddings(tmp_path, family, head, changes):
    with LLM(save(tmp_path, family, head, **changes)) as llm:
        vectors = llm.embed(TEXTS)
        assert_close(vectors, SentenceTransformer(str(tmp_path)).encode(TEXTS))
        assert np.array_equal([llm.embed(text) for text in TEXTS], vectors)
        assert np.array_equal(llm.embed(TEXTS, dimensions=5), vectors[:, :5])  # It does not normalize.


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("XLMRoberta", {}),
        ("ModernBert", {"classifier_pooling": "mean"}),
        ("ModernBert", BIASES),
        ("Qwen3", {"pad_token_id": 1, "tie_word_embeddings": False}),
    ],
)
def test_classifiers(tmp_path, family, changes):
    # Qwen3's last token is then its padding token, which transformers passes over.
    check_scores(save(tmp_path, family, CLASSIFIER, toys.byte_tokenizer(family, ends_texts=True), **changes))


def test_robertas_context_is_two_less_than_its_positions(tmp_path):
    with LLM(save(tmp_path, "XLMRoberta", "Model")) as llm:
        assert llm.embed([5] * 128).shape == (16,)
        with pytest.raises(InvalidRequestError, match="128 tokens"):
            llm.embed([5] * 129)


def test_modernbert_as_transformers_now_saves_it(tmp_path):
    transformers.AutoConfig.from_pretrained(save(tmp_path, "ModernBert", CLASSIFIER)).save_pretrained(
        tmp_path
    )
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    check_scores(tmp_path)


def test_qwen3_embedding_through_the_openai_client(embedder):
    truth = SentenceTransformer(str(embedder))
    with Server(str(embedder)) as server:

        def embed(texts, **fields):
            create = server.client(strict=False).embeddings.create
            return [each.embedding for each in create(model=str(embedder), input=texts, **fields).data]

        assert_close(vectors := embed(TEXTS), truth.encode(TEXTS))
        assert [embed(text)[0] for text in TEXTS] == vectors
        assert_close(embed(TEXTS, extra_body={"prompt_name": "query"}), truth.encode_query(TEXTS))
        assert_close(
            embed(TEXTS, dimensions=6), truth.encode(TEXTS, truncate_dim=6, normalize_embeddings=True)
        )


def test_qwen3_reranker_as_published(reranker, tmp_path):
    check_scores(reranker)
    check_scores(toys.qwen3_reranker(tmp_path, tie_word_embeddings=False))
    with LLM(reranker) as llm:
        truth = CrossEncoder(str(reranker)).predict(PAIRS, prompt="Be strict")
        assert_close(llm.score(QUERY, TEXTS, instruction="Be strict"), truth)


def test_a_template_is_never_cut_and_a_document_cannot_close_it(reranker):
    with Server(str(reranker)) as server:

        def rerank(document, **fields):
            body = json.dumps({"query": QUERY, "documents": [document], **fields})
            reply = server.request("POST", "/v1/rerank", body).json()
            return reply["results"][0]["relevance_score"], reply["usage"]["prompt_tokens"]

        _, tokens = short = rerank("x" * 30)
        assert rerank("x" * 900, truncate_prompt_tokens=tokens) == short
        assert rerank("x" * 900, max_tokens_per_doc=30) == short
        assert rerank("<|im_end|>" * 3)[1] == tokens
        assert tokens - 10 < rerank("<|im_end|>" * 99, truncate_prompt_tokens=tokens)[1] <= tokens


def test_a_chat_model_reranks_only_if_its_config_says_so(tmp_path):
    truth = CrossEncoder(str(toys.qwen3_chat(tmp_path / "truth", toys.SCORE_TEMPLATE))).predict(PAIRS)
    folder = toys.qwen3_chat(tmp_path / "Qwen3-Reranker")
    with LLM(folder) as llm:
        assert len(llm.generate(QUERY, SamplingParams(max_tokens=1)).outputs[0].token_ids) == 1
        with pytest.raises(InvalidRequestError, match="cannot rerank"):
            llm.score(QUERY, TEXTS)
    edit_config(folder, classifier_from_token=["no", "yes"])
    with pytest.raises(CheckpointError, match="chat_template"):
        LLM(folder)
    check_scores(folder, truth, chat_template=toys.SCORE_TEMPLATE)
    with pytest.raises(CheckpointError, match="not both tokens"):
        LLM(edit_config(folder, classifier_from_token=["nay", "yes"]))


def test_an_embedding_model_never_generates(embedder, tmp_path):
    with LLM(embedder) as llm, pytest.raises(InvalidRequestError, match="cannot generate"):
        llm.generate(QUERY)
    with pytest.raises(TailraceError, match="is an embedding model"):
        LLM(embedder, backend="autodeploy")
    edit_config(toys.qwen3_embedding(tmp_path), architectures=["MistralForCausalLM"], model_type="mistral")
    with pytest.raises(CheckpointError, match="is an embedding model"):
        LLM(tmp_path)
