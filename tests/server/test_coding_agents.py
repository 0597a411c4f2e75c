"""Codex and Claude Code themselves, given only a URL and a key. `make agents` installs them."""

import json
import subprocess
import sys

import pytest

from benchmarks import namespace
from tests.support.coding_agents import ANSWERS, PROGRAMS
from tests.support.server import ROOT, save_talking_toy
from tests.support.toy import edit_config


@pytest.mark.slow
def test_each_agent_calls_a_tool_and_answers_two_questions(tmp_path):
    assert PROGRAMS.exists(), "Run `make agents`."
    model = edit_config(save_talking_toy(tmp_path / "model"), max_position_embeddings=32768)
    command = [sys.executable, "-m", "tests.support.coding_agents", str(model), str(tmp_path)]
    runs = json.loads(subprocess.check_output(namespace.isolated(command), cwd=ROOT))
    for name in "codex", "claude_code":
        assert [(run["status"], run["answer"]) for run in runs[name]] == [(0, each) for each in ANSWERS], (
            runs[name]
        )
    # Both hide a refusal by asking again in another way.
    assert not any("Reconnecting" in run["log"] for run in runs["codex"])
    assert [run["log"].count("[API REQUEST]") for run in runs["claude_code"]] == [2, 1]
