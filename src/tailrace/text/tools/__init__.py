"""Tool calling: how each family of models is told of tools, writes calls, and is held to them."""
