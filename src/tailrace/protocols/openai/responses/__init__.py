"""OpenAI's Responses API."""

from tailrace.protocols.openai.responses.routes import ResponsesApi, refuse_websocket

__all__ = ["ResponsesApi", "refuse_websocket"]
