"""Offline batches: a file of requests in OpenAI's batch format, answered into a file of results."""
