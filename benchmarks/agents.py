"""Counts SmolLM3-3B's right tool calls and finished agent tasks, on Tailrace and on llama-server."""

import argparse
import json
import os
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import openai

import tailrace
from benchmarks import options
from benchmarks.client import HOST
from benchmarks.engines import REPOSITORY, Engines
from benchmarks.models import FORMATS
from benchmarks.peers import AGENT_PACKAGE, LLAMA_PACKAGE, NO_TELEMETRY, Peers
from benchmarks.servers import Server, llama_server, tailrace_server
from benchmarks.table import markdown_table
from benchmarks.tool_prompts import PROMPTS, TOOLS, Prompt

MODEL = "SmolLM3-3B"
SERVERS = ("llama-server", "tailrace")
CONTEXT_TOKENS = 8192
CALL_TOKENS = 128


def main() -> None:
    parser = options.make_parser(__doc__)
    options.add_choices(parser, "--servers", SERVERS)
    options.add_choices(parser, "--parts", ["calls", "independent", "chained"])
    # In a pure Q4_0 file the tied embedding is too coarse, and the model garbles `</tool_call>`.
    parser.add_argument("--format", choices=FORMATS, default="q4_0_mixed", help="of the GGUF file")
    parser.add_argument("--rounds", type=options.count, default=3, help="tries at each of the agent's tasks")
    args = parser.parse_args()
    engines, recorder = options.begin(args)
    recorder.run.versions |= {
        "tailrace": tailrace.__version__,
        "llama.cpp": f"in {LLAMA_PACKAGE.replace('==', ' ')}",
        "openai": openai.__version__,
        "agent": AGENT_PACKAGE.replace("==", " "),
    }
    rows = []
    for name in args.servers:
        row = [name]
        with start(name, engines, args) as server:
            url = f"http://{HOST}:{server.port}/v1"
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
            model = client.models.list().data[0].id
            for part in args.parts:
                tries: list[dict[str, Any]] = []
                recorder.add(part=part, server=name, model=MODEL, format=args.format, tries=tries)
                for outcome in (
                    (try_prompt(client, model, prompt) for prompt in PROMPTS)
                    if part == "calls"
                    else try_tasks(engines.peers, url, model, part, args.rounds)
                ):
                    print(name, json.dumps(outcome, ensure_ascii=False), flush=True)
                    tries.append(outcome)
                    recorder.save()
                row.append(f"{sum(each['is_right'] for each in tries)} of {len(tries)}")
                if part == "calls" and (unparsed := sum(map(is_right_but_unparsed, PROMPTS, tries))):
                    row[-1] += f", and {unparsed} left as text"
        rows.append(row)
    print(f"\n{markdown_table(['Server', *(f'Right: {part}' for part in args.parts)], rows)}")


def start(name: str, engines: Engines, args: argparse.Namespace) -> Server:
    """Neither server is told how the model writes its calls."""
    if name == "llama-server":
        return llama_server(engines, MODEL, args.format, 1, CONTEXT_TOKENS)
    settings = engines.tailrace_options(MODEL, args.format) | {"max_seq_len": CONTEXT_TOKENS}
    return tailrace_server(settings, engines.peers.log("tailrace-server"))


def try_prompt(client: openai.OpenAI, model: str, prompt: Prompt) -> dict[str, Any]:
    try:
        reply = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": prompt.text}],
            tools=TOOLS,
            temperature=0,
            max_tokens=CALL_TOKENS,
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        )
    except openai.APIStatusError as error:
        return {"prompt": prompt.text, "is_right": False, "error": error.message}
    message = reply.choices[0].message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return {
        "prompt": prompt.text,
        "is_right": prompt.is_answered_by(calls),
        "calls": calls,
        "content": message.content,
        "prompt_tokens": reply.usage.prompt_tokens,
    }


def is_right_but_unparsed(prompt: Prompt, outcome: dict[str, Any]) -> bool:
    """Tells a server that misses the model's call from a model that makes a wrong one."""
    texts = re.findall(r"<tool_call>(.*?)</tool_call>", outcome.get("content") or "", re.DOTALL)
    try:
        calls = [(call["name"], json.dumps(call["arguments"])) for call in map(json.loads, texts)]
    except (json.JSONDecodeError, KeyError, TypeError):
        return False
    return not outcome.get("calls") and prompt.is_answered_by(calls)


def try_tasks(peers: Peers, url: str, model: str, task: str, count: int) -> Iterator[dict[str, Any]]:
    """All at once, since each try reasons for minutes."""
    python = peers.agent_python()
    with ThreadPoolExecutor(count) as pool:
        for each in as_completed([pool.submit(try_task, python, url, model, task) for _ in range(count)]):
            yield each.result()


def try_task(python: Path, url: str, model: str, task: str) -> dict[str, Any]:
    command = [python, "-m", "benchmarks.workers.agent_worker", url, model, task]
    environment = {**os.environ, **NO_TELEMETRY}
    return json.loads(subprocess.check_output(command, cwd=REPOSITORY, env=environment))


if __name__ == "__main__":
    main()
