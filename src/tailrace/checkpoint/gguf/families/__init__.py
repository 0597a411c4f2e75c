"""What llama.cpp's converter does to each family's config and tensors, undone."""
