"""Safetensors checkpoints that were quantized by another tool. Imported only when one is opened."""
