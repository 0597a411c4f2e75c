"""Builds the model with transformers, and reads the properties that serving needs."""

import copy
import inspect
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.quantizers.auto import get_hf_quantizer

from tailrace.backends.autodeploy.adapter import check_adapter, with_adapter
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.processor import Processor
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError, TailraceError
from tailrace.ops.interface import Floats

# These apply to a model whose config has no maximum position.
DEFAULT_CONTEXT, LONGEST_CONTEXT = 8192, 2**20

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
_NAMES_SHOWN = 5
_SCALE = re.compile(r"(weight|proj)_scale\w*$|\.(scales|scale_weight|SCB)$")


class Model:
    def __init__(self, checkpoint: Checkpoint, args: LlmArgs) -> None:
        with refusing(f"transformers {transformers.__version__} cannot load {checkpoint.name}"):
            self.module = module = _load(checkpoint, args.trust_remote_code)
        self.name = type(module).__name__
        self.config = module.config.get_text_config(decoder=True)
        self.vocab_size: int = module.get_input_embeddings().weight.shape[0]
        """Lowered by the self-check, if the model has fewer logits."""
        self.default_context, self.longest_context = _contexts(self.config)
        self.image_token: int | None = getattr(module.config, "image_token_id", None)
        self.place = torch.device("cpu")
        self.arguments = set(inspect.signature(module.forward).parameters)

    def tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, dtype=torch.int64, device=self.place)

    def run(self, inputs: dict[str, Any], wanted: Any) -> tuple[Tensor, Any]:
        """Runs a batch of size 1. Returns the logits of the `wanted` tokens, and the model's whole output."""
        rows = self.tensor(wanted if len(wanted) else [0])
        if "logits_to_keep" in self.arguments:
            output = self.module(**inputs, logits_to_keep=rows, return_dict=True)
            logits = output.logits[0]
        else:
            output = self.module(**inputs, return_dict=True)
            logits = output.logits[0, rows]
        return logits[: len(wanted), : self.vocab_size].float(), output

    def encode_image(self, inputs: dict[str, Any]) -> Any:
        """Runs the vision encoder. It may run on another thread during a step."""
        encode = self.module.base_model.get_image_features
        names = inspect.signature(encode).parameters
        with torch.inference_mode():
            tensors = {
                name: torch.as_tensor(inputs[name], device=self.place) for name in names if name in inputs
            }
            floats = {
                name: each.to(self.module.dtype) for name, each in tensors.items() if each.is_floating_point()
            }
            output = encode(**tensors | floats, return_dict=True)
        return type(output)(
            **{name: output[name] for name in ("pooler_output", "deepstack_features") if name in output}
        )


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns any exception from the model's code into a `CheckpointError` that starts with `what`."""
    try:
        yield
    except (TailraceError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{what}: {describe(error)}") from error


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, NotImplementedError) and text else f"{type(error).__name__}: {text}"


def outline(checkpoint: Checkpoint, args: LlmArgs) -> tuple[int, int, int]:
    """Returns the parameter count, the default context and the longest, without loading any weights."""
    with (
        refusing(f"transformers {transformers.__version__} cannot load {checkpoint.name}"),
        torch.device("meta"),
    ):
        kind, config = _class_and_config(checkpoint, args.trust_remote_code)
        # This raises if the quantization needs a package that is not installed.
        check_quantizer: Any = get_hf_quantizer
        check_quantizer(copy.deepcopy(config), None, None, weights_only=True, user_agent={})
        module = kind.from_config(config, trust_remote_code=args.trust_remote_code)
        return int(module.num_parameters()), *_contexts(module.config.get_text_config(decoder=True))


def _class_and_config(checkpoint: Checkpoint, trusts_code: bool) -> tuple[Any, Any]:
    file = checkpoint.config
    if not trusts_code and "auto_map" in file and file.get("model_type") not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{checkpoint.name} needs its own code to be run. To allow that, set trust_remote_code."
        )
    architecture = file.architecture
    if "For" in architecture and not architecture.endswith(("CausalLM", "ConditionalGeneration", "CLM")):
        raise CheckpointError(f"{architecture} does not generate text.")
    if checkpoint.adapter is not None:
        check_adapter(checkpoint.adapter)
    folder = checkpoint.fetch_for_transformers(with_code=trusts_code)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
    if config.is_encoder_decoder:
        raise CheckpointError(f"{architecture} has an encoder and a decoder. Only decoders are served.")
    reads_images = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and architecture.endswith(
        "ConditionalGeneration"
    )
    kind = transformers.AutoModelForImageTextToText if reads_images else transformers.AutoModelForCausalLM
    return kind, config


def _load(checkpoint: Checkpoint, trusts_code: bool) -> Any:
    transformers.logging.disable_progress_bar()
    kind, config = _class_and_config(checkpoint, trusts_code)
    checkpoint.fetch_weights()
    module, report = kind.from_pretrained(
        checkpoint.folder,
        config=config,
        dtype="auto",  # The tensors then stay memory-mapped.
        experts_implementation="eager",  # This loop multiplies by one expert's matrix at a time.
        trust_remote_code=trusts_code,
        weights_only=True,
        output_loading_info=True,
        # Hide any adapter: if transformers loaded one here, it would not report the model's missing keys.
        adapter_kwargs={"subfolder": os.devnull},
    )
    _refuse_any("The checkpoint lacks the tensors", report["missing_keys"])
    # transformers skips a scheme that it does not know, and would use the weights without their scales.
    if scales := sorted(filter(_SCALE.search, report["unexpected_keys"])):
        raise CheckpointError(
            f"{checkpoint.name} is quantized in a way that transformers does not read: {scales[0]} is unused."
        )
    if checkpoint.adapter is not None:
        module, unmatched = with_adapter(module, checkpoint.adapter)
        _refuse_any("The adapter does not fit its base: PEFT cannot match the tensors", unmatched)
    return module.eval().requires_grad_(False)


def _refuse_any(fault: str, tensors: Iterable[str]) -> None:
    if names := sorted(tensors):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise CheckpointError(f"{fault} {', '.join(names[:_NAMES_SHOWN])}{more}.")


def _contexts(config: Any) -> tuple[int, int]:
    lengths = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    context = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    if context is None:
        return DEFAULT_CONTEXT, LONGEST_CONTEXT
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in ropes, *ropes.values():
        # Beyond this length, LongRoPE would change every sequence's angles to suit the batch's longest.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            context = min(context, rope["original_max_position_embeddings"])
    return min(context, LONGEST_CONTEXT), context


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
