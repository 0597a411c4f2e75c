"""A model's files, from a folder or the Hugging Face Hub: config, generation defaults and weights."""

from tailrace.checkpoint.checkpoint import Checkpoint, resolve_folder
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
    "resolve_folder",
]
