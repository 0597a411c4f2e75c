"""From a request's images to the engine's. Only `reader` and `decoding` need the autodeploy extra."""
