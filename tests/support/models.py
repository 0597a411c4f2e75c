"""The real models that tests use."""

from functools import cache
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@cache
def smol_folder():
    """Downloaded on first use. Read only: edit a copy."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(SMOL, allow_patterns=files, ignore_patterns=["*/*"]))
