"""Has the model call a function, and answer from its result: python examples/tool_call.py [URL]"""

import json
import sys

from openai import OpenAI

WEATHER = {"Oslo": "4 degrees and raining", "Cairo": "31 degrees and sunny"}
PARAMETERS = {"type": "object", "properties": {"city": {"enum": list(WEATHER)}}, "required": ["city"]}

client = OpenAI(
    base_url=(sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000") + "/v1", api_key="none"
)
settings = {
    "model": client.models.list().data[0].id,
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}],
    "temperature": 0,
    "max_tokens": 60,
}
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
reply = client.chat.completions.create(
    messages=messages, tool_choice="required", parallel_tool_calls=False, **settings
)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    print("Call:", call.function.name, call.function.arguments)
    result = WEATHER[json.loads(call.function.arguments)["city"]]
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(
    client.chat.completions.create(messages=messages, tool_choice="none", **settings)
    .choices[0]
    .message.content
)
