"""A model's files, from a folder, a GGUF file or the Hugging Face Hub: config, defaults and weights."""

from typing import TYPE_CHECKING

from tailrace.checkpoint.checkpoint import Checkpoint, resolve_tokenizer
from tailrace.checkpoint.files import Settings, is_present, read_json, read_text
from tailrace.checkpoint.model_config import GenerationDefaults, ModelConfig
from tailrace.checkpoint.tensor import TensorRef

if TYPE_CHECKING:
    from tailrace.checkpoint.quantized.fp8 import Fp8Ref
else:

    def __getattr__(name):
        # On first use, since it needs numpy.
        if name != "Fp8Ref":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tailrace.checkpoint.quantized.fp8 import Fp8Ref

        return Fp8Ref


__all__ = [
    "Checkpoint",
    "Fp8Ref",
    "GenerationDefaults",
    "ModelConfig",
    "Settings",
    "TensorRef",
    "is_present",
    "read_json",
    "read_text",
    "resolve_tokenizer",
]
