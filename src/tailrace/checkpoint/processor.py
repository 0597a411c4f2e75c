"""A checkpoint's own way of turning an image into placeholders and tensors. Needs the autodeploy extra."""

from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import transformers

from tailrace.checkpoint.files import check_text_files

_TEXT_OUTPUTS = ("input_ids", "attention_mask")


class Processor:
    def __init__(self, folder: Path, trusts_code: bool) -> None:
        try:
            self._processor = _load(folder, trusts_code)
        except (OSError, ValueError):
            check_text_files(folder)
            raise
        self.placeholder = str(self._processor.image_token)
        """What the chat template writes for an image."""

    def run(self, text: str, image: PIL.Image.Image, **options: Any) -> tuple[list[int], dict[str, Any]]:
        """The ids of a text with one placeholder, and the model's other inputs as arrays."""
        return _ids_and_inputs(self._call(text, image, **options))

    def expand(self, image: PIL.Image.Image) -> tuple[str, list[int], dict[str, Any]]:
        """The text that takes the placeholder's place, and what `run` gives for the placeholder alone."""
        outputs = self._call(self.placeholder, image, return_text_replacement_offsets=True)
        ids, inputs = _ids_and_inputs(outputs)
        match outputs.get("text_replacement_offsets"):
            case [[{"replacement": str(text)}]]:
                return text, ids, inputs
        return self._processor.tokenizer.decode(ids), ids, inputs

    def expected_tokens(self, width: int, height: int) -> int:
        """From the size alone. 0 if the processor cannot tell."""
        try:
            counts = self._processor._get_num_multimodal_tokens(image_sizes=[(height, width)])
            return int(counts["num_image_tokens"][0])
        except Exception:
            return 0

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

    def _call(self, text: str, image: PIL.Image.Image, **options: Any) -> Any:
        return self._processor(
            text=[text], images=[[image]], return_tensors="pt", add_special_tokens=False, **options
        )


def _ids_and_inputs(outputs: Any) -> tuple[list[int], dict[str, Any]]:
    inputs = {
        name: each.numpy()
        for name, each in outputs.items()
        if name not in _TEXT_OUTPUTS and hasattr(each, "numpy")
    }
    return outputs["input_ids"][0].tolist(), inputs


def _load(folder: Path, trusts_code: bool) -> Any:
    """An empty dict stands in for any video processor, since those need torchvision."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
    kind = transformers.PROCESSOR_MAPPING.get(type(config), None)
    options = {"trust_remote_code": trusts_code, "backend": "pil"}
    if kind is None or "video_processor" not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(folder, **options)

    def check_part(self: Any, name: str, part: Any) -> Any:
        return None if name == "video_processor" else kind.check_argument_for_proper_class(self, name, part)

    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check_part})
    return lenient.from_pretrained(folder, video_processor={}, **options)
