"""What the names of GGUF files say: which hold models, of which quantization, and in which parts."""

import re
from collections.abc import Collection

from tailrace.errors import CheckpointError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL | re.ASCII)
# Image encoders and the quantizer's statistics are published beside the models.
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)imatrix[^/]*$|\.imatrix\.gguf$")


def parts_of(name: str) -> list[str]:
    """Every file of the set that `name` belongs to, in order."""
    match = _match_part(name)
    if not match:
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(names: Collection[str]) -> dict[str, str]:
    """One file of each model, by its name without the ending. A whole file wins over its split copy."""
    models: dict[str, str] = {}
    for name in sorted(names):
        is_inside = not {"", ".."} & set(name.split("/"))
        is_hidden = name.rpartition("/")[2].startswith(".")
        if (
            name.lower().endswith(".gguf")
            and is_inside
            and not is_hidden
            and not _NOT_A_MODEL.search(name.lower())
        ):
            if part := _match_part(name):
                models.setdefault(part[1], name)
            else:
                models[name[: -len(".gguf")]] = name
    return models


def matching(names: Collection[str], quant: str) -> list[str]:
    """The models that `quant` describes best. An underscore continues a name: Q4_0 is not Q4_0_4_4."""
    models, wanted = models_among(names), re.escape(quant)
    for pattern in (rf"(^|/){wanted}$", rf"[-._ ]{wanted}$", rf"(^|[-._ /]){wanted}[-. /]"):
        search = re.compile(pattern, re.IGNORECASE).search
        if found := [name for stem, name in models.items() if search(stem) or search(name)]:
            return found
    return []


def choose_model(place: str, names: Collection[str], quant: str | None) -> str:
    """A file of the one model that `quant` describes or, without it, of the only model."""
    models = models_among(names)
    if not models:
        raise CheckpointError(f"{place} has no GGUF model to take {quant!r} from.")
    found = list(models.values()) if quant is None else matching(names, quant)
    if len(found) == 1:
        return found[0]
    problem = "several GGUF models" if found else "no GGUF model"
    problem += "" if quant is None else f" named {quant!r}"
    raise CheckpointError(
        f"{place} has {problem}. Choose one by the end of its name, as in {place}:QUANT. "
        f"It has: {', '.join(models)}."
    )


def _match_part(name: str) -> re.Match[str] | None:
    match = _PART.fullmatch(name)
    return match if match and 1 <= int(match[2]) <= int(match[3]) else None
