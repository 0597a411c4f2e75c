"""What the names of GGUF files say: which hold models, of which quantization, and in which parts."""

import re
from collections.abc import Collection

from tailrace.errors import CheckpointError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL | re.ASCII)
# Image encoders, the quantizer's statistics and draft models are published beside the models. As in
# llama.cpp, only lower case marks a draft: `Name-MTP-Q8_0.gguf` is a whole model with its MTP layers.
# `Name-imatrix-Q4_0.gguf` is a model too, which was quantized with the statistics.
_COMPANION = re.compile(r"(?i:mmproj|^imatrix|imatrix(?!.*q\d))|(mtp|eagle3|dflash|dspark)-")


def parts_of(name: str) -> list[str]:
    """Every file of the set that `name` belongs to, in order."""
    match = _match_part(name)
    if not match:
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(names: Collection[str]) -> dict[str, str]:
    """One file of each model, by its name without the ending."""
    return {
        stem: name for stem, name in _by_stem(names).items() if not _COMPANION.search(stem.rpartition("/")[2])
    }


def matching(names: Collection[str], quant: str) -> list[str]:
    """The models that `quant` describes best. An underscore continues a name: Q4_0 is not Q4_0_4_4.

    A file that is named like a companion is taken only by its whole name.
    """
    models, wanted = models_among(names), re.escape(quant)
    for files, pattern in (
        (models, rf"(^|/){wanted}$"),
        (_by_stem(names), rf"(^|/){wanted}$"),
        (models, rf"[-._ ]{wanted}$"),
        (models, rf"(^|[-._ /]){wanted}[-. /]"),
    ):
        search = re.compile(pattern, re.IGNORECASE).search
        if found := [name for stem, name in files.items() if search(stem) or search(name)]:
            return found
    return []


def choose_model(place: str, names: Collection[str], quant: str | None) -> str:
    """A file of the one model that `quant` describes or, without it, of the only model."""
    models = models_among(names)
    found = list(models.values()) if quant is None else matching(names, quant)
    if len(found) == 1:
        return found[0]
    if models:
        problem = "several GGUF models" if found else "no GGUF model"
        problem += "" if quant is None else f" named {quant!r}"
        problem += f". Choose one by the end of its name, as in {place}:QUANT. It has: {', '.join(models)}"
    else:
        problem = f"no GGUF model to take {quant!r} from"
    companions = [stem for stem in _by_stem(names) if stem not in models]
    if passed := [stem for stem in companions if quant and quant.lower() in stem.lower()]:
        problem += (
            f". These are named like draft models, image encoders or imatrix data: {', '.join(passed)}. "
            "If one is a whole model, give its whole name after the colon"
        )
    raise CheckpointError(f"{place} has {problem}.")


def _by_stem(names: Collection[str]) -> dict[str, str]:
    """One file of each set of GGUF parts. A whole file wins over its split copy."""
    files: dict[str, str] = {}
    for name in sorted(names):
        is_inside = not {"", ".."} & set(name.split("/"))
        is_hidden = name.rpartition("/")[2].startswith(".")
        if name.lower().endswith(".gguf") and is_inside and not is_hidden:
            if part := _match_part(name):
                files.setdefault(part[1], name)
            else:
                files[name[: -len(".gguf")]] = name
    return files


def _match_part(name: str) -> re.Match[str] | None:
    match = _PART.fullmatch(name)
    return match if match and 1 <= int(match[2]) <= int(match[3]) else None
