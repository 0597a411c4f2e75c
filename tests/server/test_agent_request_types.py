"""Every field of the `openai` package's Responses requests, and of the `anthropic` package's, has its place.

Our schemas declare each field that is honoured, accepted or refused by name. What they leave out is listed
here: kinds of object, which are refused by their tag or, for hosted tools, left out of the prompt.
"""

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types.responses import input_token_count_params, response_create_params

from tailrace.errors import InvalidRequestError
from tailrace.protocols.anthropic.requests import MessagesRequest
from tailrace.protocols.openai.responses.requests import ResponsesRequest
from tailrace.protocols.schemas import convert
from tests.support.request_types import unplaced

OPENAI_HOSTED = """
    clock code_interpreter file_search image_generation mcp programmatic_tool_calling tool_search web_search
    web_search_2025_08_26 web_search_preview web_search_preview_2025_03_11
"""
OPENAI_REFUSED = "apply_patch computer computer_use_preview local_shell shell video_read"
RESPONSES_KINDS = {
    "tools[].type": f"{OPENAI_HOSTED} {OPENAI_REFUSED}",
    "input[].tools[].type": f"{OPENAI_HOSTED} {OPENAI_REFUSED}",
    "tool_choice.type": f"{OPENAI_HOSTED} {OPENAI_REFUSED} computer_use",
    "input[].content[].type": "input_audio input_file input_video_reference",
    "input[].output[].type": "input_audio input_file",
    "input[].type": """
        apply_patch_call apply_patch_call_output clock_call clock_call_output code_interpreter_call
        computer_call computer_call_output file_search_call image_generation_call
        local_shell_call local_shell_call_output mcp_approval_request mcp_approval_response mcp_call
        mcp_list_tools program program_output reasoning_deadline shell_call shell_call_output tool_search_call
        tool_search_output video_metadata_call video_metadata_call_output video_read_call
        video_read_call_output web_search_call
    """,
}

ANTHROPIC_HOSTED = """
    advisor_20260301 code_execution_20250522 code_execution_20250825 code_execution_20260120
    code_execution_20260521 mcp_toolset tool_search_tool_bm25 tool_search_tool_bm25_20251119
    tool_search_tool_regex tool_search_tool_regex_20251119 web_fetch_20250910 web_fetch_20260209
    web_fetch_20260309 web_fetch_20260318 web_search_20250305 web_search_20260209 web_search_20260318
"""
ANTHROPIC_REFUSED = """
    bash_20241022 bash_20250124 browser_toolset_20260801 computer_20241022 computer_20250124 computer_20251124
    computer_toolset_20260801 memory_20250818 text_editor_20241022 text_editor_20250124 text_editor_20250429
    text_editor_20250728 wait_20261101
"""
BLOCK = "messages[].content[]"
MESSAGES_KINDS = {
    "tools[].type": f"{ANTHROPIC_HOSTED} {ANTHROPIC_REFUSED}",
    "thinking.type": "between_tools",
    f"{BLOCK}.tool.definition.type": f"{ANTHROPIC_HOSTED} {ANTHROPIC_REFUSED}",
    f"{BLOCK}.tool.type": "mcp_tool_reference mcp_toolset_reference",
    f"{BLOCK}.status": "running",
    f"{BLOCK}.content[].type": "browser_state",
    # PDFs, and uploaded files.
    **{f"{each}.source.type": "base64 file url" for each in (BLOCK, f"{BLOCK}.content[]")},
    **{f"{each}.source.content[].source.type": "file" for each in (BLOCK, f"{BLOCK}.content[]")},
    # The last line's are refused only in a message of the wrong role.
    f"{BLOCK}.type": """
        advisor_tool_result bash_code_execution_tool_result code_execution_tool_result compaction
        container_upload fallback mcp_tool_listing mcp_tool_result mcp_tool_use redacted_thinking
        server_tool_use text_editor_code_execution_tool_result tool_search_tool_result web_fetch_tool_result
        web_search_tool_result
        document image search_result thinking tool_addition tool_removal tool_result tool_use
    """,
}


@pytest.mark.parametrize(
    ("theirs", "ours", "kinds"),
    [
        (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest, RESPONSES_KINDS),
        (input_token_count_params.InputTokenCountParams, ResponsesRequest, RESPONSES_KINDS),
        (message_create_params.MessageCreateParamsStreaming, MessagesRequest, MESSAGES_KINDS),
        (message_count_tokens_params.MessageCountTokensParams, MessagesRequest, MESSAGES_KINDS),
        (beta_create_params.MessageCreateParamsStreaming, MessagesRequest, MESSAGES_KINDS),
        (beta_count_params.MessageCountTokensParams, MessagesRequest, MESSAGES_KINDS),
    ],
)
def test_every_field_is_placed(theirs, ours, kinds):
    listed = {f"{path}={kind}" for path, names in kinds.items() for kind in names.split()}
    assert unplaced(theirs, ours) - listed == set()


@pytest.mark.parametrize(
    ("schema", "body", "hosted", "refused"),
    [
        (ResponsesRequest, {"input": "Hello"}, OPENAI_HOSTED, OPENAI_REFUSED),
        (MessagesRequest, {"messages": []}, ANTHROPIC_HOSTED, ANTHROPIC_REFUSED),
    ],
    ids=["responses", "messages"],
)
def test_hosted_tools_are_left_out_and_other_built_in_tools_are_refused(schema, body, hosted, refused):
    for kind in hosted.split():
        assert convert(body | {"tools": [{"type": kind}]}, schema).tools == [None]
    for kind in refused.split():
        with pytest.raises(InvalidRequestError, match=rf"tools\[0\].type.*{kind}"):
            convert(body | {"tools": [{"type": kind}]}, schema)
