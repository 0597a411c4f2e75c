"""Streams a reply through Anthropic's client: python examples/anthropic_stream.py [URL]"""

import sys

from anthropic import Anthropic

client = Anthropic(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000", api_key="none")
with client.messages.stream(
    model=client.models.list().data[0].id,
    max_tokens=30,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
print(f"\n{stream.get_final_message().usage.output_tokens} tokens")
