"""Tailrace: an LLM inference engine and server."""
