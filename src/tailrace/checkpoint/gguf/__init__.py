"""GGUF files, presented as the config and tensors of a transformers checkpoint."""
