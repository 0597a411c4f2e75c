"""Applies the model's adapter with PEFT, which knows every method and variant."""

from typing import TYPE_CHECKING, Any

import transformers
from torch import nn

from tailrace.backends.autodeploy.lazy import make_plain
from tailrace.checkpoint.files import check_for_transformers
from tailrace.checkpoint.lora import CONFIG_FILE, is_duplicate
from tailrace.errors import CheckpointError

if TYPE_CHECKING:
    from tailrace.checkpoint.merging import ModelAdapter

_NAME = "default"


def check_adapter(adapter: "ModelAdapter") -> None:
    name, file = adapter.source.name, adapter.file
    if not transformers.utils.is_peft_available():
        raise CheckpointError(
            f"{name} has an adapter. The autodeploy backend needs PEFT to apply it: pip install peft."
        )
    check_for_transformers(adapter.source.folder / CONFIG_FILE)
    if (task := file.get("task_type")) not in (None, "CAUSAL_LM"):
        raise CheckpointError(
            f"The adapter in {name} does not generate text: its task_type is {task!r:.100}."
        )
    # These live in the `forward` of PEFT's wrapper, which sees whole sequences and is not called here.
    for key in "num_virtual_tokens", "alora_invocation_tokens", "xlora_depth":
        if file.get(key):
            raise CheckpointError(f"The adapter in {name} sets {key}. Only adapters of weights are served.")


def with_adapter(module: Any, adapter: "ModelAdapter") -> tuple[Any, set[str]]:
    """Returns the adapted model, and the names of the tensors that are missing or left over."""
    import peft

    # Plain LoRA leaves the base's matrices alone. For the rest, PEFT may copy or change any of them.
    is_plain = all(".lora_A." in each.name or ".lora_B." in each.name for each in adapter.tensors)
    make_plain(module, keep_unread=is_plain and adapter.file.get("init_lora_weights") in (True, False, None))
    if adapter.vocab_size not in (None, len(module.get_input_embeddings().weight)):
        module.resize_token_embeddings(adapter.vocab_size, mean_resizing=False)
    folder = str(adapter.source.folder)
    config = peft.PeftConfig.from_pretrained(folder)
    config.inference_mode = True
    wrapper = peft.PeftModel(module, config, _NAME)
    report = wrapper.load_adapter(folder, _NAME, torch_device="cpu")
    layers: list[Any] = [each for each in wrapper.modules() if isinstance(each, peft.tuners.lora.Linear)]
    for layer in layers:
        if layer.use_dora.get(_NAME):  # Unmerged, it would take the norm of the whole matrix in every step.
            base = layer.float().get_base_layer()
            base.weight = nn.Parameter(base.weight.clone(), requires_grad=False)  # It may be tied.
            layer.merge(safe_merge=True)
    names = {tensor.name for tensor in adapter.tensors}
    left = (name for name in report.unexpected_keys if not is_duplicate(name, names))
    return wrapper.get_base_model(), {*report.missing_keys, *left}
