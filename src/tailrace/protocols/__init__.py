"""Wire formats to our types and back. No protocol imports another; the modules here are shared."""
