"""The served model through its life: loading, ready, draining, stopped."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tailrace.config import LlmArgs
from tailrace.errors import ModelNotFoundError, UnavailableError
from tailrace.service.model_service import ModelService


class ModelManager:
    """Starts loading at once, on a thread of its own. Protocols find their model through `get`.

    `on_change` is called, from any thread, when the load ends either way and when the engine dies.
    """

    def __init__(self, args: LlmArgs, name: str | None, on_change: Callable[[], None]) -> None:
        self.name = name or args.model
        self.created = int(time.time())
        self.service: ModelService | None = None
        self.load_error: BaseException | None = None
        self.engine_died = False
        # trtllm-serve calls a local model by its last name, so its clients do too.
        is_unnamed_path = name is None and os.path.exists(args.model)
        self._names = {self.name, Path(args.model).absolute().name if is_unnamed_path else self.name}
        self._draining = False
        self._on_change = on_change
        self._loader = threading.Thread(target=self._load, args=(args,), name="tailrace-loader", daemon=True)
        self._loader.start()

    def check_name(self, name: str | None) -> None:
        if name and name not in self._names:
            raise ModelNotFoundError(f"The model {name[:200]!r} does not exist. We serve {self.name!r}.")

    def get(self, name: str | None = None) -> ModelService:
        """The model of that name, or the only one, if it can take work now."""
        self.check_name(name)
        if self._draining:
            raise UnavailableError("The server is shutting down.")
        if self.service is None:
            raise UnavailableError(
                "The model failed to load." if self.load_error else "The model is loading."
            )
        self.service.check_health()
        return self.service

    def drain(self) -> None:
        """Refuses new work, and lets what is open run on."""
        self._draining = True

    def shutdown(self, timeout: float) -> bool:
        """Fails what is open. False if a load or a step is still running after `timeout` seconds."""
        self.drain()
        if self.service is None:
            return self.load_error is not None
        return self.service.shutdown(timeout)

    def _load(self, args: LlmArgs) -> None:
        try:
            self.service = ModelService(args, on_death=self._on_death)
        except BaseException as error:
            self.load_error = error
        self._on_change()

    def _on_death(self) -> None:
        self.engine_died = True
        self._on_change()
