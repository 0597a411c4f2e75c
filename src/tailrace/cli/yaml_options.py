"""Options written in YAML: `--config` files and `--set` values."""

import re
from pathlib import Path
from typing import Any

import yaml

from tailrace.cli.values import Values, choices_of, from_text, is_group, kinds_of, nest
from tailrace.conversion import decode_text
from tailrace.errors import ConfigError
from tailrace.option_groups import Layer, Options, merge, merge_layers

_NULL_TAG = "tag:yaml.org,2002:null"
# Text copied from a web page has no-break spaces, which YAML takes for letters.
_ODD_SPACE = re.compile(r"(?m)^ *(?:-|[\w.-]+:)?[^\S \n\r]")


def read_file(group: type[Options], path: str) -> Values:
    try:
        text = decode_text(Path(path).expanduser().read_bytes(), path, ConfigError)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    values = _read(group, [], text, path)
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold options as 'name: value' lines.{_odd_space_note(text)}")
    return values


def read_assignment(group: type[Options], assignment: str) -> Values:
    name, equals, text = assignment.partition("=")
    if not equals or not name.strip():
        raise ConfigError(f"--set takes PATH=VALUE, not {assignment!r}.")
    path = _path(name)
    if not text.strip():
        raise ConfigError(f"--set {name} has no value. Write null to unset it.")
    return nest(path, _read(group, path, text, f"--set {name}"))


def _read(group: type[Options], path: list[str], text: str, source: str) -> Any:
    try:
        nodes = list(yaml.compose_all(text, yaml.SafeLoader))
        documents = [node for node in nodes if node.tag != _NULL_TAG]
        if len(documents) > 1:
            raise _fault("a second document starts here, but only one is allowed", documents[1])
        return _value(group, path, next(iter(documents or [node for node in nodes if node.value]), None))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        line = mark.line + 1 if mark else 1
        raise ConfigError(f"{source}, line {line}: {problem}.{_odd_space_note(text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"{source} is not YAML: line {line} has the control character U+{error.character:04X}. Remove it."
        ) from None
    except RecursionError:
        raise ConfigError(f"{source} is nested too deeply.") from None


def _value(group: type[Options], path: list[str], node: yaml.Node | None) -> Any:
    if node is None or node.tag == _NULL_TAG:
        if path == ["api_key"] and not (node and node.value):
            return ""  # Only the word null means no key. A blank is a key that went missing, and is refused.
        # A heading whose lines are all commented out changes nothing, unless it is a choice among kinds.
        is_null = node is None or node.value or choices_of(group, path)
        is_turned_off = is_null and type(None) in kinds_of(group, path)
        return {} if is_group(group, path) and not is_turned_off else None
    if isinstance(node, yaml.ScalarNode):
        return from_text(group, path, node.value)
    if isinstance(node, yaml.MappingNode) and is_group(group, path):
        return _group(group, path, node)
    if isinstance(node, yaml.SequenceNode) and path == ["models"]:  # Each has options of the top level.
        return [
            _value(group, [] if isinstance(item, yaml.MappingNode) else ["model"], item)
            for item in node.value
        ]
    if isinstance(node, yaml.SequenceNode) and path == ["served_model_name"]:
        return [_value(group, path, item) for item in node.value]
    return yaml.constructor.SafeConstructor().construct_object(node, deep=True)


def _group(group: type[Options], path: list[str], node: yaml.MappingNode) -> Values:
    lines: dict[tuple[str, ...], int] = {}
    for key, _ in node.value:
        if (name := tuple(_key(key))) in lines:
            raise _fault(f"'{'.'.join([*path, *name])}' is already set on line {lines[name]}", key)
        lines[name] = key.start_mark.line + 1
    yaml.constructor.SafeConstructor().flatten_mapping(node)  # Expands `<<`.
    # An option can still come twice: from `<<`, or once under its heading and once with dots.
    values: Values = {}
    layers = []
    for key, item in node.value:
        value = _value(group, path + _key(key), item)
        values = merge(values, nest(_key(key), value))
        layers.append(Layer(f"line {key.start_mark.line + 1}", nest(path + _key(key), value)))
    merge_layers(layers)  # Only for its check.
    return values


def _key(node: yaml.Node) -> list[str]:
    if not isinstance(node, yaml.ScalarNode):
        raise _fault("an option's name must be plain text", node)
    # Indented with no-break spaces, a group's `dtype` would set the top level's.
    if node.style is None and node.value[:1].isspace():
        raise _fault("the indentation is not made of plain spaces", node)
    return _path(node.value)


def _path(name: str) -> list[str]:
    return name.strip().replace("-", "_").split(".")


def _odd_space_note(text: str) -> str:
    if not (found := _ODD_SPACE.search(text)):
        return ""
    line = text.count("\n", 0, found.start()) + 1
    kind = "a tab" if found[0].endswith("\t") else f"the space U+{ord(found[0][-1]):04X}"
    return f" Line {line} has {kind}, where YAML needs plain spaces."


def _fault(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
