"""A model's files, from a folder, a GGUF file or the Hugging Face Hub: config, defaults and weights."""

from tailrace.checkpoint.checkpoint import Checkpoint, resolve_tokenizer
from tailrace.checkpoint.files import is_present, read_json, read_text
from tailrace.checkpoint.generation import GenerationDefaults
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.tensor import TensorRef

__all__ = [
    "Checkpoint",
    "GenerationDefaults",
    "ModelConfig",
    "Settings",
    "TensorRef",
    "is_present",
    "read_json",
    "read_text",
    "resolve_tokenizer",
]
