"""All that the Python API and the protocols share: text in, text out, admission, health and metrics."""

from tailrace.service.admission import Request
from tailrace.service.generation import Choice, Delta, Generation, Reader
from tailrace.service.manager import ModelManager
from tailrace.service.model_service import ModelService
from tailrace.service.prompts import Prompt

__all__ = [
    "Choice",
    "Delta",
    "Generation",
    "ModelManager",
    "ModelService",
    "Prompt",
    "Reader",
    "Request",
]
