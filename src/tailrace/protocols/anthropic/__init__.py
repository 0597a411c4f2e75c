"""Anthropic's Messages API."""

from tailrace.protocols.anthropic.replies import error_body
from tailrace.protocols.anthropic.routes import PATH, routes

__all__ = ["PATH", "error_body", "routes"]
