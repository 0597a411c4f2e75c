import copy

import pytest
from transformers import AutoTokenizer

from tailrace.errors import CheckpointError, ConfigError, InvalidRequestError
from tailrace.text import Tokenizer
from tests.text.toy_tokenizers import CHATML, byte_level_document, write_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = [
    {"role": "system", "content": "Be <brief> & kind.", "name": None},
    {"role": "user", "content": " щука? "},
    {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"z": "é<", "a": 1}}]},
    {"role": "assistant", "content": "It is a ", "reasoning": "Hmm"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>"}}]
TEMPLATES = {
    "chatml": CHATML,
    "trims": "{% for m in messages if m.content %}[{{ m.content | trim }}]{% endfor %}",
    "block-whitespace": "  {% for m in messages %}\n    {{ m.content }}\n  {% endfor %}\n\n",
    "tojson": (
        "{{ tools | tojson(indent=2) }}{{ documents | tojson(sort_keys=true) }}"
        "{{ messages | tojson }}{# content #}"
    ),
    "loop-controls": (
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.content }}"
        "{% if loop.last %}{% break %}{% endif %}.{% endfor %}"
    ),
    "generation-tag": (
        "{% for m in messages %}{% set x = 1 %}{% generation %}{% set x = 2 %}{{ m.content }}"
        "{% endgeneration %}{{ x }}{% endfor %}"
    ),
    "globals": (
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}"
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%C') }}{{ messages[-1].content }}"
    ),
    "variables": (
        "{{ enable_thinking }}{{ bos_token }}{{ eos_token }}{{ image_token }}{{ pad_token is defined }}"
        "{{ tools is none }}{{ messages[-1].reasoning_content }}{{ messages[-1].content }}"
    ),
}


@pytest.fixture
def load(tmp_path):
    def load(override=None, **options):
        return Tokenizer.load(write_tokenizer(tmp_path, byte_level_document(), **options), override)

    return load


@pytest.mark.parametrize("template", TEMPLATES)
def test_rendering_equals_that_of_transformers(load, tmp_path, template):
    ours = load(chat_template=TEMPLATES[template], image_token="<image>")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    chat = copy.deepcopy(CHAT)
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False, "tools": TOOLS, "documents": [{"title": "t", "text": "x"}]},
        {"add_generation_prompt": True, "enable_thinking": False, "bos_token": "B"},
        {"add_generation_prompt": False, "continue_final_message": True},
    ):
        assert ours.render_chat(chat, **options) == theirs.apply_chat_template(
            CHAT, tokenize=False, **options
        )
    assert chat == CHAT


@pytest.mark.parametrize(
    "options",
    [
        {"files": {"chat_template.jinja": "{{ 'file' }}\r\nnext\r\n"}},
        {"files": {"chat_template.jinja": "{{ 1 }}", "additional_chat_templates/tool_use.jinja": "{{ 2 }}"}},
        {
            "chat_template": [
                {"name": "tool_use", "template": "{{ 2 }}"},
                {"name": "default", "template": "{{ 1 }}"},
            ]
        },
    ],
)
def test_the_template_is_chosen_as_transformers_chooses(load, tmp_path, options):
    ours, theirs = load(**options), AutoTokenizer.from_pretrained(tmp_path)
    for tools in (None, TOOLS):
        assert ours.render_chat(HELLO, tools=tools) == theirs.apply_chat_template(
            HELLO, tools, tokenize=False
        )


def test_an_override_is_text_a_file_or_a_name(load, tmp_path):
    (tmp_path / "mine.jinja").write_text("{{ 'file' }}", "utf-8-sig")
    named = [{"name": "rag", "template": "{{ 'named' }}"}, {"name": "tool_use", "template": "{{ 'tools' }}"}]
    long_text = "{{ 'text' }}{#" + "x" * 5000 + "#}"
    for override, expected in [(long_text, "text"), (str(tmp_path / "mine.jinja"), "file"), ("rag", "named")]:
        assert load(override, chat_template=named).render_chat(HELLO, tools=TOOLS) == expected


@pytest.mark.parametrize("override", ["templates/missing.jinja", "chatml", ""])
def test_an_override_that_is_no_template_is_refused(load, override):
    with pytest.raises(ConfigError, match="neither a file"):
        load(override)


def test_an_override_file_without_a_template_is_refused(load, tmp_path):
    (tmp_path / "empty.jinja").touch()
    with pytest.raises(ConfigError, match="holds no Jinja template"):
        load(str(tmp_path / "empty.jinja"))


def test_an_empty_template_file_is_named_by_a_chat(load):
    tokenizer = load(files={"chat_template.jinja": "\n"})
    tokenizer.warm_up()
    with pytest.raises(InvalidRequestError, match=r"in chat_template\.jinja is empty"):
        tokenizer.render_chat(HELLO)


def test_a_model_without_a_template_says_what_to_do(load):
    tokenizer = load(chat_template=None)
    tokenizer.warm_up()
    assert not tokenizer.has_chat_template
    with pytest.raises(InvalidRequestError, match=r"no chat template.*`chat_template`"):
        tokenizer.render_chat(HELLO)
    with pytest.raises(InvalidRequestError, match="named rag, but no default"):
        load(chat_template={"rag": "{{ 1 }}"}).render_chat(HELLO)


@pytest.mark.parametrize("template", ["a\n{% if %}", "{{ 1 | nope }}", "{% break %}"])
def test_a_broken_template_is_the_checkpoints_fault(load, template):
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json is not valid"):
        load(chat_template=template).warm_up()


def test_text_parts_are_joined(smol):
    tokenizer = Tokenizer.load(smol)

    def render(content):
        return tokenizer.render_chat([{"role": "user", "content": content}])

    assert render([{"type": "text", "text": "a"}]) == render("a")
    assert render([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) == render("a\nb")


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("Hello", "must be a list"),
        (["Hello"], r"messages\[0\] must be an object"),
        ([{"content": "Hello"}], "'role'"),
        ([{"role": "user", "content": 3}], r"messages\[0\].content must be"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], r"content\[0\] has type 'image_url'"),
        ([{"role": "user", "content": [{"type": "text", "text": None}]}], "must have the form"),
        ([{"role": "user", "content": None}], "template refused.*content"),
    ],
)
def test_bad_messages_are_refused(load, messages, message):
    with pytest.raises(InvalidRequestError, match=message) as caught:
        load("{{ '>' + messages[0]['content'] }}").render_chat(messages)
    assert caught.value.param == "messages"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.update(messages[0], a=1) }}", "no attribute 'update'"),
        ("{{ namespace(_private=1) }}", "private name"),
    ],
)
def test_a_failing_template_fails_only_the_request(load, template, message):
    with pytest.raises(InvalidRequestError, match=message):
        load(template).render_chat(HELLO)


def test_options_that_cannot_be_honoured_are_refused(load):
    continuing = {"continue_final_message": True, "add_generation_prompt": False}
    with pytest.raises(InvalidRequestError, match="needs add_generation_prompt to be false"):
        load().render_chat(HELLO, continue_final_message=True)
    with pytest.raises(InvalidRequestError, match="no content to continue"):
        load().render_chat([{"role": "assistant"}], **continuing)
    with pytest.raises(InvalidRequestError, match="leaves it out"):
        load("{{ 'fixed' }}").render_chat(HELLO, **continuing)
    with pytest.raises(InvalidRequestError, match="tools must be a list of objects"):
        load().render_chat(HELLO, tools=["f"])
