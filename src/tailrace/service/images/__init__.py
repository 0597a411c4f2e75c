"""Image inputs, from a request to the engine's tensors. Only `reader` needs the autodeploy extra."""
