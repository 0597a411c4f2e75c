"""The checks that the routes of embedding models and rerankers share."""

from collections.abc import Iterator
from contextlib import contextmanager

from tailrace.checkpoint import ModelConfig
from tailrace.errors import CheckpointError, DeviceError
from tailrace.models.checks import ComputeCapability, NoTarget


@contextmanager
def without_fallback(compute_capability: ComputeCapability) -> Iterator[None]:
    """Makes `NoTarget` final, since autodeploy only generates. It then refuses a GPU."""
    try:
        yield
    except NoTarget as error:
        raise CheckpointError(str(error)) from None
    if compute_capability is not None:
        raise DeviceError("Embedding models and rerankers run only on the CPU.")


def is_reranker(config: ModelConfig) -> bool:
    """Raises for a classifier that has more than one label."""
    if not config.architecture.endswith("ForSequenceClassification"):
        return False
    names = config.value("id2label", dict[str, object] | None, None)
    labels = len(names) if names else config.value("num_labels", int, 2)
    if labels != 1:
        raise CheckpointError(
            f"This is a classifier with {labels} labels. Only a reranker, which has one, is served."
        )
    return True
