"""Which model answers, since SMG's requests name none."""

from tailrace.errors import ModelNotFoundError, UnavailableError
from tailrace.service import ModelManager, ModelService, ServedModel


def first_model(models: ModelManager) -> ModelService:
    return _first(models).get()


def loaded_model(models: ModelManager) -> ModelService:
    """The same, even while it takes no work."""
    model = _first(models)
    return model.service or model.get()


def _first(models: ModelManager) -> ServedModel:
    """Its absence is UNAVAILABLE, on which the gateway tries another worker."""
    if models.first_name is None:
        raise UnavailableError("No model is loaded.")
    try:
        return models.find(models.first_name)
    except ModelNotFoundError:
        raise UnavailableError(f"The model {models.first_name!r} has been unloaded.") from None


def embedding_model(models: ModelManager) -> ModelService:
    found = [each for each in models.served() if (service := each.service) and service.info.task == "embed"]
    if len(found) == 1:
        return found[0].get()
    if not found:
        models.check_ready()  # It may be yet to load.
    return first_model(models)
