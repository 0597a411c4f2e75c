"""One process for each engine, which keeps its model loaded. Each may run in its own environment."""
