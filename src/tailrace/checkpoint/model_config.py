"""config.json."""

from typing import Annotated

import msgspec

from tailrace.checkpoint.settings import Settings


class ModelConfig(Settings):
    """The file as written: each model family knows its own keys and their defaults."""

    @property
    def architecture(self) -> str:
        names: list[str] = self.value("architectures", Annotated[list[str], msgspec.Meta(min_length=1)])
        return names[0]
