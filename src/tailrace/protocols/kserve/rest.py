from tailrace.protocols.http import Route
from tailrace.service import ModelManager


def routes(models: ModelManager) -> list[Route]:
    return []
