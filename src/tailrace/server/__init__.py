"""The HTTP and gRPC listeners, their connection limits, and the lifecycle of a server process."""
