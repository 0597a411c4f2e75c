"""gpt-oss's format. An output is a run of messages, each with a header that says what it is for."""
