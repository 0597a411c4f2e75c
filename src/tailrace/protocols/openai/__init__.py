"""OpenAI's HTTP API, with trtllm-serve's extra fields."""

from tailrace.protocols.openai.errors import send_error
from tailrace.protocols.openai.routes import OpenAiApi

__all__ = ["OpenAiApi", "send_error"]
