"""A checkpoint's own way of turning an image into placeholders and tensors. Needs the autodeploy extra."""

from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import transformers

_TEXT_OUTPUTS = ("input_ids", "attention_mask")


class Processor:
    def __init__(self, folder: Path, trusts_code: bool) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(
            folder, trust_remote_code=trusts_code, backend="pil"
        )
        self.placeholder = str(self._processor.image_token)
        """What the chat template writes for an image."""

    def run(self, text: str, image: PIL.Image.Image, **options: Any) -> tuple[list[int], dict[str, Any]]:
        """The ids of a text with one placeholder, and the model's other inputs as arrays."""
        outputs = self._processor(
            text=[text], images=[[image]], return_tensors="pt", add_special_tokens=False, **options
        )
        inputs = {
            name: each.numpy()
            for name, each in outputs.items()
            if name not in _TEXT_OUTPUTS and hasattr(each, "numpy")
        }
        return outputs["input_ids"][0].tolist(), inputs

    def example(self) -> tuple[list[int], dict[str, Any]]:
        """For a self-check, as cheap as the processor allows."""
        pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
        options = (
            {"do_image_splitting": False}
            if getattr(self._processor.image_processor, "do_image_splitting", False)
            else {}
        )
        return self.run(
            f"Here is one: {self.placeholder} What does it show?", PIL.Image.fromarray(pixels), **options
        )
