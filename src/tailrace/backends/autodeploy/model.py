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

from tailrace.backends.autodeploy import lazy
from tailrace.backends.autodeploy.adapter import check_adapter, with_adapter
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.checkpoint import missing_weights
from tailrace.checkpoint.weights import entry_file
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError, TailraceError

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
    """Returns the parameter count, the default context and the longest, without reading any matrix.

    If the weights are on this machine, their names and shapes are checked too.
    """
    source, trusts_code = checkpoint.source, args.trust_remote_code
    with refusing(f"transformers {transformers.__version__} cannot load {checkpoint.name}"):
        kind, config = _class_and_config(checkpoint, trusts_code)
        is_here = entry_file(source, checkpoint.config) is not None and not missing_weights(source)
        if is_here and not _reads_its_folder(checkpoint, config, trusts_code):
            module = _load_base(checkpoint, trusts_code)
        else:
            module = _empty(kind, config, trusts_code)
        return int(module.num_parameters()), *_contexts(module.config.get_text_config(decoder=True))


def _empty(kind: Any, config: Any, trusts_code: bool) -> Any:
    with torch.device("meta"), no_init_weights():
        return kind.from_config(copy.deepcopy(config), trust_remote_code=trusts_code)


def _reads_its_folder(checkpoint: Checkpoint, config: Any, trusts_code: bool) -> bool:
    """Whether the model's class may look for more than the weights there, so that it needs the path."""
    has_own_code = trusts_code and "auto_map" in checkpoint.config
    return bool(has_own_code or getattr(config, "extra_files", ())) and not _is_quantized(checkpoint)


def _is_quantized(checkpoint: Checkpoint) -> bool:
    return checkpoint.scheme is not None or checkpoint.quant_method is not None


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
    if _is_quantized(checkpoint):  # Our readers and kernels deal with that.
        for each in config, config.get_text_config(decoder=True):
            for key in "quantization_config", "compression_config":
                vars(each).pop(key, None)
    if config.is_encoder_decoder:
        raise CheckpointError(f"{architecture} has an encoder and a decoder. Only decoders are served.")
    reads_images = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and architecture.endswith(
        "ConditionalGeneration"
    )
    kind = transformers.AutoModelForImageTextToText if reads_images else transformers.AutoModelForCausalLM
    return kind, config


def _load(checkpoint: Checkpoint, trusts_code: bool) -> Any:
    module = _load_base(checkpoint, trusts_code)
    if checkpoint.adapter is not None:
        module, unmatched = with_adapter(module, checkpoint.adapter)
        _refuse_any("The adapter does not fit its base: PEFT cannot match the tensors", unmatched)
    lazy.make_plain(module, keep_unread=True)
    return module.eval().requires_grad_(False)


def _load_base(checkpoint: Checkpoint, trusts_code: bool) -> Any:
    transformers.logging.disable_progress_bar()
    kind, config = _class_and_config(checkpoint, trusts_code)
    options = {
        "dtype": "auto",
        "experts_implementation": "eager",  # This loop multiplies by one expert's matrix at a time.
        "output_loading_info": True,
        "use_kernels": False,  # It would look for them on the hub.
    }
    if _reads_its_folder(checkpoint, config, trusts_code):
        checkpoint.fetch_weights()
        module, report = kind.from_pretrained(
            checkpoint.folder,
            config=config,
            trust_remote_code=trusts_code,
            weights_only=True,
            # Hide any adapter: if transformers loaded one here, it would not report the missing keys.
            adapter_kwargs={"subfolder": os.devnull},
            **options,
        )
    else:
        # An Auto class takes no state dict, but it tells the model's class and its part of the config.
        empty = _empty(kind, config, trusts_code)
        own = config if type(empty.config) is type(config) else config.get_text_config()
        state = lazy.state_dict(checkpoint.base_tensors())
        module, report = type(empty).from_pretrained(None, config=own, state_dict=state, **options)
    _refuse_any("The checkpoint lacks the tensors", report["missing_keys"])
    # transformers skips a scheme that it does not know, and would use the weights without their scales.
    if scales := sorted(filter(_SCALE.search, report["unexpected_keys"])):
        raise CheckpointError(
            f"{checkpoint.name} is quantized in a way that transformers does not read: {scales[0]} is unused."
        )
    return module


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
