"""A checkpoint's vision tower and projector on transformers, for a native target."""

import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from tailrace.checkpoint import Checkpoint, TensorRef
from tailrace.errors import CheckpointError
from tailrace.ops.interface import Floats

logger = logging.getLogger(__name__)


class VisionTower:
    def __init__(
        self, checkpoint: Checkpoint, tensors: Mapping[str, TensorRef], place: str, dtype: str
    ) -> None:
        """`tensors` are the tower's, under the checkpoint's names."""
        self._module = _load(checkpoint, tensors, getattr(torch, dtype))
        try:
            self._module.to(place)
        except torch.OutOfMemoryError:
            logger.warning(
                "The KV cache has left no room for the vision tower on the GPU, so it runs on the CPU. "
                "To make room, lower kv_cache_config.free_gpu_memory_fraction."
            )
            self._module.to("cpu", torch.float32)
            place, dtype = "cpu", "float32"
        self._place, self._dtype = torch.device(place), getattr(torch, dtype)

    def encode(self, inputs: dict[str, Any]) -> Floats:
        """Returns a row for each image token: its embedding, and then any features for DeepStack."""
        encode = self._module.get_image_features
        with torch.inference_mode():
            tensors = {
                name: self._tensor(inputs[name])
                for name in inspect.signature(encode).parameters
                if name in inputs
            }
            output = encode(**tensors, return_dict=True)
            parts = [output.pooler_output, *(output.get("deepstack_features") or ())]
            # Each part is a batch, or a sequence, of the tiles that the processor made of the image.
            rows = [torch.cat([tile.reshape(-1, tile.shape[-1]) for tile in part]) for part in parts]
            features: Floats = torch.cat(rows, dim=1).float().cpu().numpy()
        return features

    def _tensor(self, array: Any) -> torch.Tensor:
        tensor = torch.as_tensor(array, device=self._place)
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


def _load(checkpoint: Checkpoint, tensors: Mapping[str, TensorRef], dtype: torch.dtype) -> Any:
    """The whole wrapper, around a language model of no layers and one token.

    Only the wrapper knows how its parts are joined, and how the published tensors become its own.
    """
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    text = config.get_text_config(decoder=True)
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    for section in config, text:  # The tensors are read as floats.
        vars(section).pop("quantization_config", None)
    if hasattr(config, "audio_config"):
        config.audio_config = None
    state = {
        name: torch.tensor(tensor.read(), dtype=dtype)
        for name, tensor in tensors.items()
        if not name.endswith(".position_ids")  # Old checkpoints saved this constant.
    }
    kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would warn that the language model is missing.
    warnings.filterwarnings("ignore", "Initializing zero-element tensors")  # Gemma 4 has a table by layer.
    try:
        module, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            attn_implementation="sdpa",
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    text_names = "model.language_model.", "lm_head."
    if missing := [name for name in report["missing_keys"] if not name.startswith(text_names)]:
        raise CheckpointError(f"The checkpoint lacks the vision tower's tensor {min(missing)!r}.")
    return module.base_model.eval().requires_grad_(False)
