"""A tokenizer with Harmony's tokens, and a template with the restrictions of gpt-oss's own."""

from tailrace.text.harmony import MARKERS, RETURN
from tests.text.toy_tokenizers import added, byte_level_document, write_tokenizer

TEMPLATE = """\
{% macro turn(header, text) %}<|start|>{{ header }}<|message|>{{ '' + text }}<|end|>{% endmacro %}
{% set first = messages[0].content if messages[0].role in ('system', 'developer') else '' %}
{% set seen = namespace(call=none, tools='') %}
{% for f in (tools or []) | map(attribute='function') %}
  {% set seen.tools = seen.tools + '// ' + f.description + ' type ' + f.name + ';' %}
  {% for name, p in (f.parameters.properties or {}).items() %}
    {% set default = '=' + p.default if p.enum and p.default is defined else '' %}
    {% set seen.tools = seen.tools + (p.description or '') + name + default + ';' %}
  {% endfor %}
{% endfor %}
{{ turn('system', 'Reasoning: ' + reasoning_effort | default('medium')) -}}
{{ turn('developer', first + seen.tools) if first or tools -}}
{% for m in messages %}
  {% if m.role == 'user' %}
    {{- turn('user', m.content) -}}
  {% elif m.role == 'tool' %}
    {{- turn('functions.' + seen.call + ' to=assistant<|channel|>commentary', m.content | tojson) -}}
  {% elif m.role == 'assistant' and '<|channel|>final<|message|>' in m.content %}
    {{- raise_exception('tags in the content') -}}
  {% elif 'tool_calls' in m %}
    {{- raise_exception('content and thinking') if m.content and m.thinking -}}
    {% set answers = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}
    {% if (m.content or m.thinking) and not answers | rejectattr('tool_calls') | list %}
      {{- turn('assistant<|channel|>analysis', m.content or m.thinking) -}}
    {% endif %}
    {% set f = m.tool_calls[0].function %}
    {% set seen.call = f.name %}
    {{- '<|start|>assistant to=functions.' + f.name + '<|channel|>commentary json<|message|>' -}}
    {{- f.arguments | tojson + '<|call|>' -}}
  {% elif m.role == 'assistant' %}
    {{- turn('assistant<|channel|>final', m.content) -}}
  {% endif %}
{% endfor %}
{{ '<|start|>assistant' if add_generation_prompt }}"""

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"


def call(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


def write_harmony_tokenizer(folder, template=TEMPLATE, special=True):
    """Returns the size of the vocabulary."""
    document = byte_level_document()
    first = len(document["model"]["vocab"])
    tokens = [added("<|endoftext|>"), *(added(each, special or each == RETURN) for each in MARKERS)]
    tokens = [{"id": first + at, **token} for at, token in enumerate(tokens)]
    settings = {"chat_template": template, "bos_token": None, "eos_token": RETURN}
    write_tokenizer(folder, document | {"added_tokens": tokens}, **settings)
    return first + len(tokens)
