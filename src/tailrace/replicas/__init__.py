"""Engines as replicas of a Ray Serve deployment, behind one HTTP API."""
