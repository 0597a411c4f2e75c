"""config.json."""

import re
from typing import Annotated, Any, Self

import msgspec

from tailrace.checkpoint.files import check_inside
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import Source

TRANSFORMERS_VERSION = (5, 27, 1)
"""The release that we read a folder like."""

_VERSIONED_FILE = re.compile(r"config\.(\d{1,9}(?:\.\d{1,9})*).*\.json")


class ModelConfig(Settings):
    """The file as written: each model family knows its own keys and their defaults."""

    @property
    def architecture(self) -> str:
        names: list[str] = self.value("architectures", Annotated[list[str], msgspec.Meta(min_length=1)])
        return names[0]

    def with_defaults(self, **defaults: Any) -> Self:
        """A family's values for the keys that are missing or null."""
        unset = {key: value for key, value in defaults.items() if self.get(key) is None}
        return self.overridden(**unset)

    def overridden(self, **values: Any) -> Self:
        return type(self)({**self, **values}, self.origin)


def read_config(source: Source) -> ModelConfig:
    """config.json or the file that it points to, with a nested `quantization_config` moved to the top."""
    config = ModelConfig.read(source.folder / "config.json")
    if name := _versioned_file(config.value("configuration_files", list[str] | None, None) or []):
        check_inside(config.origin, name)
        source.fetch([name])
        config = ModelConfig.read(source.folder / name)
    nested = decoder_section(config).get("quantization_config")
    if nested and not config.get("quantization_config"):
        return config.overridden(quantization_config=nested)
    return config


def decoder_section(config: Settings) -> dict[str, Any]:
    """The language model's part of a composite config, under any name that transformers looks for."""
    sections = (config.get(key) for key in ("decoder", "generator", "text_config"))
    return next((section for section in sections if section and isinstance(section, dict)), {})


def _versioned_file(names: list[str]) -> str | None:
    """transformers sorts the versions as text, and takes the last before one that is newer than itself."""
    chosen = None
    for version, name in sorted(
        (found[1], name) for name in names if (found := _VERSIONED_FILE.fullmatch(name))
    ):
        if tuple(map(int, version.split("."))) > TRANSFORMERS_VERSION:
            break
        chosen = name
    return chosen
