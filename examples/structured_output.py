"""Gets a typed object from a running server: python examples/structured_output.py [URL]"""

import sys

from openai import OpenAI
from pydantic import BaseModel, Field


class Country(BaseModel):
    capital: str = Field(max_length=30)


client = OpenAI(
    base_url=(sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000") + "/v1", api_key="none"
)
response = client.responses.parse(
    model=client.models.list().data[0].id,
    input="What is the capital of France? Answer in JSON.",
    text_format=Country,
    temperature=0,
)
print(repr(response.output_parsed))
