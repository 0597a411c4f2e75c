"""Reads and makes datasets in trtllm-bench's format."""
