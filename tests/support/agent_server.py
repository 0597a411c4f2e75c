"""A scripted server whose model reasons and calls tools, and what the agents' protocols test it with."""

import json

from tests.support.server import Server

KEY = "sesame"
ORIGIN = "https://app.example"
# Shaped like Qwen3's.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools>
Call them as <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}{% endif %}"""

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
CALLS = (
    "<think>\nTwo things.\n</think>\n\nLooking 🦀\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)


def start(model, strings, *flags):
    flags += "--chat_template", TEMPLATE, "--allowed_origins", ORIGIN, "--allowed_hosts", "llm.example"
    return Server(model, *flags, strings=strings, api_key=KEY, env={"TAILRACE_API_KEY": KEY})


def post(server, path, **body):
    return server.request("POST", path, json.dumps(body))


def saying(server, text):
    """Within the block, each reply is this text and then the end of the turn."""
    return server.strings.pulled("script", [*post(server, "/tokenize", prompt=text).json()["tokens"], 2])


def named_events(response):
    assert response.status == 200, response.body
    events = []
    for block in response.body.decode().removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
