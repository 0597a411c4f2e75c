"""The parts that model families share, written against the op interface."""
