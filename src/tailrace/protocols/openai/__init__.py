"""OpenAI's HTTP API, with trtllm-serve's extra fields."""

from tailrace.protocols.openai.replies import error_body
from tailrace.protocols.openai.routes import OpenAiApi

__all__ = ["OpenAiApi", "error_body"]
