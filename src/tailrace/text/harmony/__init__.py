"""Harmony, the chat format of gpt-oss. An output is a series of messages, each with a channel header."""
