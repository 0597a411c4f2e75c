"""config.json."""

from typing import Annotated, Any, Self

import msgspec

from tailrace.checkpoint.settings import Settings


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
