"""Tool calling: how each model family is shown tools, writes calls, and is constrained to valid ones."""
