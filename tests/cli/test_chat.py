import os
import signal
import subprocess
import sys

from tailrace.text import Tokenizer
from tests.support.agent_server import TEMPLATE
from tests.support.models import SMOL
from tests.support.puppet import Strings
from tests.support.server import ROOT, save_talking_toy

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_it_remembers_until_cleared_and_survives_a_refused_line(smol):
    lines = [
        "My name is Ada.",
        "What is my name?",
        "/clear",
        "x " * 400,
        "",
        "What is my name?",
        "/exit",
        "Unread",
    ]
    command = [
        sys.executable,
        "-m",
        "tailrace",
        "chat",
        SMOL,
        "--temperature=0",
        "--max_tokens=12",
        "--max_seq_len=256",
    ]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    _, remembered, forgotten = result.stdout.splitlines()
    assert remembered != forgotten
    assert "maximum context length" in result.stderr
    assert (result.returncode, result.stderr.count(" tokens in ")) == (1, 3)


def test_control_codes_are_shown_and_ctrl_c_stops_only_the_reply(tmp_path):
    folder, strings = save_talking_toy(tmp_path / "toy"), Strings(tmp_path / "strings")
    strings.pull("script", [*Tokenizer.load(folder).encode("a\x1b[2Jb\n"), *[100] * 8000])
    strings.pull("slow")
    command = [sys.executable, "-m", "tests.support.puppet", strings.folder, "chat", folder]
    with subprocess.Popen(
        command, cwd=ROOT, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **PIPES
    ) as chat:
        print("Hello", file=chat.stdin, flush=True)
        assert chat.stdout.readline() == "a\\x1b[2Jb\n"
        chat.send_signal(signal.SIGINT)
        assert ", stopped" in chat.communicate()[1]
    assert chat.returncode == 0


def test_bad_bytes_cost_one_line_and_reasoning_stands_apart_from_the_answer(tmp_path):
    folder, strings = save_talking_toy(tmp_path / "toy"), Strings(tmp_path / "strings")
    strings.pull("script", [*Tokenizer.load(folder).encode("<think>\nEasy.\n</think>\n\nHi."), 2])
    command = [sys.executable, "-m", "tests.support.puppet", strings.folder, "chat", folder]
    result = subprocess.run(
        [*command, "--chat_template", TEMPLATE],
        cwd=ROOT,
        env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"},
        input=b"caf\xe9\nHello\n",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    *_, refusal, reasoning, gap, answer, _ = result.stdout.decode().splitlines()
    assert "not valid Unicode" in refusal
    assert "/clear" not in refusal
    assert (result.returncode, reasoning, gap, answer) == (1, "Easy.", "", "Hi.")
