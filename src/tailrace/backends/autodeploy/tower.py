"""transformers' vision tower, for a native target that has only the language model."""

from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from tailrace.backends.autodeploy.model import refusing
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.processor import Processor
from tailrace.ops.interface import Floats


class VisionTower:
    def __init__(self, checkpoint: Checkpoint, module: str, place: str, dtype: str) -> None:
        """`module` starts the names of its tensors."""
        self._place, self._dtype = torch.device(place), getattr(torch, dtype)
        with refusing(f"transformers {transformers.__version__} cannot run the vision tower"):
            folder = checkpoint.fetch_for_transformers(with_code=False)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            _, example = Processor(folder, trusts_code=False).example()
            with no_init_weights():
                tower = transformers.AutoModel.from_config(config.vision_config, dtype=self._dtype)
            tensors = {
                name.removeprefix(f"{module}."): torch.tensor(tensor.read(), dtype=self._dtype)
                for name, tensor in checkpoint.tensors().items()
                if name.startswith(f"{module}.")
            }
            tower.load_state_dict(tensors, assign=True)
            self._tower = tower.eval().requires_grad_(False).to(self._place)
            self.image_token: int = config.image_token_id
            self.width = self.encode(example).shape[1]

    def encode(self, inputs: dict[str, Any]) -> Floats:
        """Returns an embedding for each image token. It may run on another thread during a step."""
        with torch.inference_mode():
            pixels = torch.as_tensor(inputs["pixel_values"], dtype=self._dtype, device=self._place)
            output = self._tower(
                pixels, grid_thw=torch.as_tensor(inputs["image_grid_thw"], device=self._place)
            )
            features: Floats = output.pooler_output.float().cpu().numpy()
        return features
