import pytest

from tests.support.models import EMBEDDER, RERANKER
from tests.support.native import require_native_targets  # noqa: F401


@pytest.fixture(scope="session")
def texts():
    return [
        "Berlin has about 3.7 million inhabitants.",
        "",
        "Crème brûlée, NAÏVE café; 北京欢迎你 🦀 [SEP] don't\u200b stop\x00!",
        "The river runs past the old mill and on to the sea. " * 19,
        "How many people live in Berlin? Nobody has counted them twice.",
        "x" * 150,
    ]


@pytest.fixture(scope="session")
def true_embedder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER)


@pytest.fixture(scope="session")
def true_reranker():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(RERANKER)
