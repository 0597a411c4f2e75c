"""Anthropic's Messages API."""

from tailrace.protocols.anthropic.routes import PATH, error_body, routes

__all__ = ["PATH", "error_body", "routes"]
