"""OpenAI's Responses API."""

from tailrace.protocols.openai.responses.routes import ResponsesApi

__all__ = ["ResponsesApi"]
