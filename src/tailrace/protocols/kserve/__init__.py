"""KServe v2, over gRPC and REST."""
