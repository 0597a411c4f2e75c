"""Takes Codex and Claude Code through a tool call and a second question, against a scripted server.

`python -m tests.support.coding_agents MODEL FOLDER` prints what happened as JSON. It runs only in the network
namespace of `benchmarks.namespace`, so that the agents can reach nothing but the server.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import namespace
from tests.support.agent_server import KEY, post, start
from tests.support.puppet import Strings

PROGRAMS = Path(sys.prefix) / "agents/node_modules/.bin"
ANSWERS = ["The note names a fruit.", "It is yellow."]

# Each is a word that the agents' own prompts lack, so that a reply proves that the model was shown it.
_NOTE, _SECOND_CUE = "quince", "Zanzibar"
_QUESTIONS = ["What is in note.txt?", f"What colour is it in {_SECOND_CUE}?"]
_CODEX_WITHOUT_TELEMETRY = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
"""


def codex(url, home):
    """With its own default model, Codex offers a custom tool that runs JavaScript."""
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f'openai_base_url = "{url}/v1"\n{_CODEX_WITHOUT_TELEMETRY}')
    command = [PROGRAMS / "codex", "exec", "--skip-git-repo-check"]
    code = 'text((await tools.exec_command({cmd: "cat note.txt"})).output);'
    call = {"name": "exec", "arguments": {"input": code}}
    return [command, [*command, "resume", "--last"]], {"CODEX_API_KEY": KEY}, call


def claude_code(url, home):
    command = [PROGRAMS / "claude", "--debug-to-stderr", "--print"]
    env = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    call = {"name": "Read", "arguments": {"file_path": str(home / "note.txt")}}
    return [command, [*command, "--continue"]], env, call


def converse(server, agent, home):
    def tokens(text):
        return post(server, "/tokenize", prompt=text).json()["tokens"]

    def reply(text):
        return [*tokens(text), 2]

    home.mkdir()
    (home / "note.txt").write_text(f"One {_NOTE}\n")
    commands, env, call = agent(f"http://127.0.0.1:{server.port}", home)
    env |= {"HOME": str(home), "PATH": os.environ["PATH"]}
    cues = [(tokens(f" {cue}"), reply(text)) for cue, text in zip((_NOTE, _SECOND_CUE), ANSWERS, strict=True)]
    first = reply(f"<tool_call>\n{json.dumps(call)}\n</tool_call>")
    with server.strings.pulled("script", first), server.strings.pulled("cues", cues):
        for command, question in zip(commands, _QUESTIONS, strict=True):
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 180}
            done = subprocess.run([*command, question], cwd=home, env=env, **options)
            yield {"status": done.returncode, "answer": done.stdout.strip(), "log": done.stderr}


def main(model, folder):
    namespace.require_no_route()
    with start(model, Strings(folder / "strings"), "--served_model_name", "*") as server:
        runs = {
            each.__name__: list(converse(server, each, folder / each.__name__))
            for each in (codex, claude_code)
        }
    print(json.dumps(runs))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
