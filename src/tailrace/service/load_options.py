"""What a request to load a model or an adapter may set, and which options it inherits."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tailrace.config import LlmArgs, ModelSpec
from tailrace.errors import ConfigError, InvalidRequestError, NotAllowedError
from tailrace.option_groups import Options
from tailrace.service.served import ECHO

_PERMISSIONS = ("trust_remote_code", "allowed_image_hosts", "allow_control_tokens")
_SOURCES = ("model", "revision", "tokenizer", "tokenizer_revision")
# Right for one checkpoint, and silently wrong or unsafe for another.
_OWN_OPTIONS = (
    *_SOURCES,
    "chat_template",
    "tool_parser",
    "reasoning_parser",
    "trust_remote_code",
    "lora_config",
)


class AdapterOptions(Options, kw_only=True, frozen=True):
    lora_path: str
    base_model: str | None = None
    """Its served name. It may be left out if there is only one."""


def shared_options(args: LlmArgs) -> LlmArgs:
    """Those of one model's that another may inherit."""
    return _with_own_options(args, LlmArgs(model=""))


def _with_own_options(args: LlmArgs, owner: LlmArgs) -> LlmArgs:
    return replace(args, **{name: getattr(owner, name) for name in _OWN_OPTIONS})


def _with_permissions(args: LlmArgs, grantors: Sequence[LlmArgs]) -> LlmArgs:
    """What all of `grantors` allow. Loading a name again must not gain what its item in `models` denies."""
    events = min(each.kv_cache_config.event_buffer_max_size for each in grantors)
    hosts = frozenset.intersection(*(each.image_hosts for each in grantors))
    first = grantors[0]
    return replace(
        args,
        allow_control_tokens=all(each.allow_control_tokens for each in grantors),
        allowed_image_hosts=first.allowed_image_hosts if hosts == first.image_hosts else tuple(sorted(hosts)),
        kv_cache_config=replace(args.kv_cache_config, event_buffer_max_size=events),
    )


def requested_spec(
    defaults: LlmArgs, name: str, options: Mapping[str, Any], earlier: ModelSpec | None
) -> ModelSpec:
    for permission in _PERMISSIONS:
        if permission in options:
            raise NotAllowedError(f"A request cannot set {permission!r}.")
    if isinstance(cache := options.get("kv_cache_config"), Mapping) and cache.get("event_buffer_max_size"):
        raise NotAllowedError("A request cannot set 'kv_cache_config.event_buffer_max_size'.")
    if options.get("served_model_name", name) != name or (name == ECHO and earlier is None):
        raise InvalidRequestError(f"This model cannot be loaded under the name {name[:200]!r}.")
    base = replace(defaults, model=name)
    if earlier is not None:
        is_same_model = options.get("model", earlier.args.model) == earlier.args.model
        base = _with_permissions(base, [earlier.args] if is_same_model else [earlier.args, defaults])
    if earlier is not None and options.get("model", earlier.args.model) == earlier.args.model:
        base = _with_own_options(base, earlier.args)
        if any(options.get(key, getattr(base, key)) != getattr(base, key) for key in _SOURCES):
            base = replace(base, trust_remote_code=defaults.trust_remote_code)
    try:
        return ModelSpec.parse(base, {"model": base.model, **options, "served_model_name": name})
    except ConfigError as error:
        raise InvalidRequestError(str(error)) from None
