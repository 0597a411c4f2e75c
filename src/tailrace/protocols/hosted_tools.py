"""Tools that OpenAI or Anthropic would run on their own servers, such as web search.

Agents offer these by default, and a model is always free not to call one, so they are left out of the prompt.
A built-in tool that the client runs, such as a shell, is refused instead: the agent cannot work without it.
"""

import re
from typing import Any

from tailrace.protocols.schemas import Converter, rule

# A type may end in a variant or a date, as `web_search_preview` and `web_search_20250305` do.
_HOSTED_TYPE = re.compile(
    r"(advisor|clock|code_execution|code_interpreter|file_search|image_generation|mcp"
    r"|programmatic_tool_calling|tool_search|web_fetch|web_search)(_\w{1,64})?"
)


def _none_if_hosted(convert: Converter, path: str, tool: Any) -> Any:
    kind = tool.get("type") if isinstance(tool, dict) else None
    return None if isinstance(kind, str) and _HOSTED_TYPE.fullmatch(kind) else convert(path, tool)


NONE_IF_HOSTED = rule(
    _none_if_hosted, description="A hosted tool, such as web_search, is accepted and unused."
)
"""For an item of a list of tools. None keeps its place, so that errors give the others' own indexes."""
