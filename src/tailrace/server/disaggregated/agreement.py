"""Checks at the start that the workers are what the file says, and can use each other's blocks."""

from pathlib import PurePath
from typing import Any

from tailrace.errors import ConfigError
from tailrace.server.disaggregated.groups import Group, Worker
from tailrace.server.disaggregated.options import by_path
from tailrace.server.disaggregated.wire import ModelStatus
from tailrace.service.identity import differences

_SYNONYMS = {("backend", "pytorch"): "native", ("cache_transceiver_config.backend", "DEFAULT"): "HTTP"}


def check_agreement(context: Group, generation: Group) -> None:
    """Every worker has given its status."""
    for group, role in (context, "CONTEXT"), (generation, "GENERATION"):
        for worker in group.workers:
            _check_options(worker, group, role)
    for decoder in generation.workers:
        for model in _models(decoder):
            for prefiller in context.workers:
                theirs = sorted(_models(prefiller), key=lambda each: each.name != model.name)
                if all(each.identity != model.identity for each in theirs):
                    raise ConfigError(
                        f"{decoder.address} could not use the blocks of {prefiller.address} for "
                        f"{model.name!r}: they differ in {differences(model.identity, theirs[0].identity)}."
                    )


def _models(worker: Worker) -> list[ModelStatus]:
    if worker.status is None or not worker.status.models:
        raise ConfigError(f"{worker.address} serves no model with cache_transceiver_config.")
    return worker.status.models


def _check_options(worker: Worker, group: Group, role: str) -> None:
    name, wanted, models = group.plan.name, dict(group.plan.options), _models(worker)
    if worker.status and worker.status.role not in (None, role):
        raise ConfigError(f"{worker.address} is in {name}, but its server_role is {worker.status.role}.")
    if model := wanted.pop("model", None):
        models = [
            each for each in models if model in (each.name, each.options["model"], PurePath(each.name).name)
        ]
        if not models:
            raise ConfigError(f"The file's model is {model!r}, but {worker.address} does not serve it.")
    for each in models:
        has = dict(by_path(each.options))
        for path, value in wanted.items():
            # A group that is off has no fields, and one that is on has no value of its own.
            actual = has.get(path, "on" if any(key.startswith(f"{path}.") for key in has) else None)
            if _plain(path, actual) != _plain(path, value):
                raise ConfigError(
                    f"The file has {path} {value!r} for {name}, but {worker.address} was started with "
                    f"{actual!r}. Start the worker with that option, or take it out of the file."
                )


def _plain(path: str, value: Any) -> Any:
    return _SYNONYMS.get((path, value), value) if isinstance(value, str) else value
