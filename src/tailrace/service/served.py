"""What a name in a request stands for: a model, or an adapter of one."""

import time
from concurrent.futures import Future
from typing import Literal

from tailrace.config import ModelSpec
from tailrace.errors import InvalidRequestError, UnavailableError
from tailrace.service.adapters import LoadedAdapter
from tailrace.service.model_service import ModelService

ECHO = "echo"


class ServedModel:
    """With no `spec` it is `echo`, which takes tensors and has no engine."""

    def __init__(self, spec: ModelSpec | None) -> None:
        self.spec = spec
        self.name = ECHO if spec is None else spec.name
        self.created = int(time.time())
        self.state: Literal["loading", "ready", "unloading", "unloaded"] = "loading" if spec else "ready"
        self.service: ModelService | None = None
        self.adapter: LoadedAdapter | None = None
        self.is_draining = False
        self.change: Future[None] = Future()
        """The latest load or unload."""

    @property
    def is_echo(self) -> bool:
        return self.spec is None

    def check_ready(self) -> None:
        if self.is_draining:
            raise UnavailableError("The server is shutting down.")
        if self.state != "ready":
            raise UnavailableError(f"The model is {self.state}.")
        if (service := self.service) is not None:
            service.check_health()

    def get(self) -> ModelService:
        """Its service, if it can take work now."""
        service = self.service
        self.check_ready()
        if self.is_echo:
            raise InvalidRequestError(f"The model {ECHO!r} takes only tensors, over KServe.", "model")
        if service is None:
            raise UnavailableError("The model is loading.")
        return service


class ServedAdapter(ServedModel):
    """It has no service of its own: its requests go to its base's, with `adapter` once that is loaded."""

    def __init__(self, name: str, path: str, base: ServedModel) -> None:
        super().__init__(None)
        self.name, self.path, self.base = name, path, base
        self.state = "loading"

    @classmethod
    def those_of(cls, base: ServedModel) -> list["ServedAdapter"]:
        """The ones in its lora_dir, which load with it."""
        lora = base.spec.args.lora_config if base.spec else None
        adapters = [cls(name, path, base) for name, path in (lora.adapters if lora else ())]
        for adapter in adapters:
            adapter.change = base.change
        return adapters

    @property
    def is_echo(self) -> bool:
        return False

    def check_ready(self) -> None:
        super().check_ready()
        self.base.check_ready()

    def get(self) -> ModelService:
        self.check_ready()
        return self.base.get()
