"""What a load would choose, and the memory that it would need. It refuses what the load would refuse."""

import math
from functools import partial

from msgspec.structs import replace

from tailrace import host
from tailrace.backends import open_checkpoint
from tailrace.backends.devices import choose_backend, on_chosen_device
from tailrace.backends.dry_run import DryRun, uses_host_memory
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.source import LocalFolder
from tailrace.config import LlmArgs
from tailrace.ops.caches import FULL, STATE, CacheLayout
from tailrace.service.preflight import check_options, preflight

_KV_BYTES = {"int8": 36 / 32, "fp8": 1}
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt")
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"}


def explain(args: LlmArgs) -> dict[str, str]:
    check_options(args)
    return on_chosen_device(args, partial(_explain, open_checkpoint(args)))


def _explain(checkpoint: Checkpoint, args: LlmArgs) -> dict[str, str]:
    args, reason = choose_backend(checkpoint, args)
    absent = _absent_files(checkpoint, args)
    checked_args = replace(args, skip_tokenizer_init=True) if "tokenizer" in absent else args
    run = preflight(checkpoint, checked_args, is_config_only=bool(absent)).run
    architecture = checkpoint.config.architecture
    lines = {"Architecture": architecture, "Device": args.device}
    if args.backend == "mocker":
        return lines | {"Served by": "the mocker", "Because": "The options ask for it.", "Weights": "none"}
    if args.backend == "autodeploy":
        lines |= {"Served by": "autodeploy", "Because": reason or "The options ask for it."}
        lines |= {"Weights": _about(run.weight_bytes), "KV cache": "known after the self-check"}
    else:
        lines["Served by"] = f"the native target {run.target}"
        lines["Because"] = f"The route of {architecture} supports this config with these options."
        lines["Weights"] = _about(run.weight_bytes) if run.weight_bytes else "known after the load"
        lines |= _of_decoder(run, args) if run.stages else {}
    if uses_host_memory(args):
        lines["Free memory"] = host.format_bytes(host.free_memory())
    # These are no errors, since sizing a model for another machine is a use of this command.
    obstacles = [f"The folder has no {' and no '.join(absent)}." if absent else None, run.shortage(args)]
    return lines | ({"Cannot load": " ".join(filter(None, obstacles))} if any(obstacles) else {})


def _absent_files(checkpoint: Checkpoint, args: LlmArgs) -> list[str]:
    """What is missing from a folder that has no weights at all, such as one with only config.json."""
    source = checkpoint.source
    if args.backend == "mocker" or checkpoint.is_gguf or not isinstance(source, LocalFolder):
        return []
    if any(name.endswith(_WEIGHT_SUFFIXES) for name in source.file_names()):
        return []
    wants_tokenizer = not args.skip_tokenizer_init and not args.tokenizer
    return ["weights"] + ["tokenizer"] * (
        wants_tokenizer and _TOKENIZER_FILES.isdisjoint(source.file_names())
    )


def _of_decoder(run: DryRun, args: LlmArgs) -> dict[str, str]:
    lines = {}
    if run.table_bytes:
        place = "read from the files as it is needed" if args.device == "cpu" else "beside the weights"
        lines["N-gram table"] = f"{_about(run.table_bytes)}, {place}"
    if args.world_size > 1:
        lines["Ranks"] = (
            f"{args.layout}, as {'Ray actors' if args.orchestrator_type else 'local processes'} over "
            f"{'NCCL' if args.device == 'cuda' else 'gloo'}; the largest holds "
            f"{_about(max(stage.weight_bytes for stage in run.stages))} of the weights, "
            "and each an equal part of the KV cache"
        )
    number_bytes = _KV_BYTES.get(args.kv_cache_config.dtype, 4 if run.is_float32 else 2)
    sizes = [_cache_bytes(stage.cache, run.context, number_bytes) for stage in run.stages]
    # Every rank's pool is counted like the largest.
    token, fixed = (args.world_size * max(each) for each in zip(*sizes, strict=True))
    kind = "recurrent state" if STATE in run.cache_groups else "windows"
    also = f", and {host.format_bytes(int(fixed))} of {kind} for each sequence" if fixed else ""
    total = f"{host.format_bytes(int(token * run.context + fixed))} for one context of {run.context:,} tokens"
    return lines | {"KV cache": f"{token:,.0f} bytes a token{also}; {total}"}


def _cache_bytes(layout: CacheLayout, context: int, number_bytes: float) -> tuple[float, float]:
    """For each token, and for each sequence."""
    numbers = {spec: 2 * math.prod(layout.shape_of(group)) for spec, group in layout.groups.items()}
    token = number_bytes * (numbers[FULL] + layout.groups[FULL].row_numbers(context) / context)
    windows = number_bytes * sum(count * spec.window for spec, count in numbers.items())
    return token, windows + sum(group.state_bytes for group in layout.groups.values())


def _about(size: float) -> str:
    return f"about {host.format_bytes(int(size))}"
