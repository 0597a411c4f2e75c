"""What a request ten times the usual size costs the server, and what one past each limit does.

The server is the mocker, with no delay and a cap on its memory. Costs are its CPU time, so the machine may
be busy.
"""

import argparse
import http.client
import itertools
import json
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from smg_grpc_proto.generated import trtllm_service_pb2 as smg

from benchmarks.models import MODELS
from tailrace.bench.stress.deployment import started
from tailrace.protocols.kserve.schema import SERVICE, message_class

MODEL, MEMORY_CAP, MIB = MODELS["135M"], 2**30, 2**20
ROUTES = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "anthropic": "/v1/messages",
    "kserve-rest": f"/v2/models/{MODEL}/infer",
    "kserve-grpc": f"/{SERVICE.full_name}/ModelInfer",
    "smg": "/trtllm.TrtllmService/Generate",
}
ALL, CHATS, TEXTS = list(ROUTES), ["chat", "anthropic"], list(ROUTES)[:-1]
JSONS, KSERVES, GRPCS = ALL[:4], ALL[3:5], ALL[4:]
UNLESS_ANTHROPIC = [each for each in ALL if each != "anthropic"]
REFUSALS = ("400", "413", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
_WORDS = ("the", "of", "river", "mill", "water", "turns", "under", "stone", "and", "wheel")
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}
_GUIDE_TYPES = {
    "json": "GUIDE_TYPE_JSON_SCHEMA",
    "regex": "GUIDE_TYPE_REGEX",
    "grammar": "GUIDE_TYPE_EBNF_GRAMMAR",
}
_numbers = itertools.count()


class Job(NamedTuple):
    tokens: int = 8
    """Of each prompt or message."""
    prompts: int = 1
    n: int = 1
    properties: int = 0
    messages: int = 1
    stops: int = 0
    stop_length: int = 12
    tools: int = 0
    biases: int = 0
    max_tokens: int = 16
    guide: tuple[str, str] | None = None
    """A constraint's kind and its text."""
    extra: dict[str, Any] | None = None
    """Fields of the protocol's own."""


# Each with the fields that grow. The tenfold ones are near the limits: 8,192 tokens of context, and 64 stops.
USUAL = {
    "Prompt of 800 tokens": (Job(tokens=800), "tokens", ALL),
    "32 prompts": (Job(prompts=32), "prompts", ["completions"]),
    # With no output, since every drawn token has to pay for the biases and the mask.
    "32 prompts and 1,000 biases": (
        Job(prompts=32, biases=1000, max_tokens=0),
        "prompts biases",
        ["completions"],
    ),
    "32 prompts and 100 properties": (
        Job(prompts=32, properties=100, max_tokens=0),
        "prompts properties",
        ["completions"],
    ),
    "12 choices": (Job(n=12), "n", UNLESS_ANTHROPIC),
    "Schema of 100 properties": (Job(properties=100), "properties", ALL),
    "51 messages": (Job(messages=51), "messages", CHATS),
    "6 stop strings": (Job(stops=6, max_tokens=256), "stops", ALL),
    "10 strict tools": (Job(tools=10), "tools", CHATS),
}


def _tensors(count: int, shape: list[int]) -> dict[str, Any]:
    return {"inputs": [{"name": f"t{at}", "datatype": "BYTES", "shape": shape} for at in range(count)]}


def _tags(count: int) -> dict[str, Any]:
    structures = [{"begin": f"<{at}>", "schema": {}, "end": "."} for at in range(count)]
    return {"response_format": {"type": "structural_tag", "triggers": ["<"], "structures": structures}}


# Made when their turn comes, since they are large. Most go as far past as the size of a body allows.
EXCESSIVE: dict[str, tuple[Callable[[], Job], list[str]]] = {
    "Body of 17 MiB": (lambda: Job(extra={"id": "x" * 17 * MIB}), JSONS),
    "Message of 33 MiB": (lambda: Job(stops=1, stop_length=33 * MIB), GRPCS),
    "JSON 500 deep": (lambda: Job(extra={"id": json.loads("[" * 500 + "]" * 500)}), JSONS),
    "4 million arrays": (lambda: Job(extra={"id": [[]] * 4_000_000}), JSONS),
    "5 million values": (lambda: Job(extra={"id": [0] * 5_000_000}), JSONS),
    "100,000 nested messages": (lambda: Job(extra={"outputs": [{}] * 100_000}), ["kserve-grpc"]),
    "10 million empty strings": (lambda: Job(extra={"stop": [""] * 10_000_000}), ["smg"]),
    "Prompt of 200,000 tokens": (lambda: Job(tokens=200_000), ALL),
    "Prompt of 3 million tokens": (lambda: Job(tokens=3_000_000), ALL),
    "250,000 messages": (lambda: Job(messages=250_001, tokens=1), CHATS),
    "500,000 prompts": (lambda: Job(prompts=500_000, tokens=1), ["completions"]),
    "2,048 prompts of 128 choices": (lambda: Job(prompts=2048, n=128), ["completions"]),
    "A million choices": (lambda: Job(n=1_000_000), UNLESS_ANTHROPIC),
    "Too many logprobs": (lambda: Job(n=128, max_tokens=8000, extra={"logprobs": 20}), ["completions"]),
    "Too many logprobs in a message": (
        lambda: Job(n=128, max_tokens=8000, extra={"output_config": {"logprobs": 20}}),
        ["smg"],
    ),
    "500,000 stop strings": (lambda: Job(stops=500_000), ALL),
    "Stop string of 15 MiB": (lambda: Job(stops=1, stop_length=15 * MIB), ALL),
    "2 million stop ids": (lambda: Job(extra={"stop_token_ids": [5] * 2_000_000}), ["completions", "smg"]),
    "Cache salt of 15 MiB": (lambda: Job(extra={"cache_salt": "x" * 15 * MIB}), ALL[:3]),
    "Schema of 200,000 properties": (lambda: Job(properties=200_000), ALL),
    "Schema as text, of 5 million arrays": (
        lambda: Job(guide=("json", '{"enum":[' + "[]," * 5_000_000 + "0]}")),
        UNLESS_ANTHROPIC,
    ),
    "Regex of 15 MiB": (lambda: Job(guide=("regex", "a|b" * 5 * MIB)), UNLESS_ANTHROPIC),
    "Grammar of 500,000 rules": (
        lambda: Job(guide=("grammar", "".join(f'r{at} ::= "a"\n' for at in range(500_000)))),
        UNLESS_ANTHROPIC,
    ),
    "Choice of 2 million strings": (lambda: Job(extra={"guided_choice": ["ab"] * 2_000_000}), ALL[:2]),
    "A million biases": (lambda: Job(biases=1_000_000), ["completions"]),
    "2 million token ids": (lambda: Job(extra={"prompt": [5] * 2_000_000}), ["completions"]),
    "6 million stop strings as text": (
        lambda: Job(extra={"parameters": {"stop": {"string_param": "[" + '"ab",' * 6_000_000 + '""]'}}}),
        ["kserve-grpc"],
    ),
    "120,000 structural tags": (lambda: Job(extra=_tags(120_000)), ALL[:2]),
    "40,000 tools": (lambda: Job(tools=40_000), CHATS),
    "50,000 tensors": (lambda: Job(extra=_tensors(50_000, [1])), KSERVES),
    "2 million dimensions": (lambda: Job(extra=_tensors(1, [1] * 2_000_000)), KSERVES),
    "Id of 15 MiB": (lambda: Job(extra={"id": "x" * 15 * MIB}), KSERVES),
    "Request id of 15 MiB": (lambda: Job(extra={"request_id": "x" * 15 * MIB}), ["smg"]),
}


def _scalar(value: Any) -> int | str:
    return value if isinstance(value, int | str) else json.dumps(value)


def body_of(protocol: str, job: Job) -> bytes:
    """No two are alike, so that neither the prefix cache nor that of grammars has them."""
    number = next(_numbers)
    draw = random.Random(number)

    def text() -> str:
        return " ".join(draw.choices(_WORDS, k=job.tokens))

    def schema_of(size: int) -> dict[str, Any]:
        properties = {f"p{number}_{at}": {"type": "integer"} for at in range(size)}
        return {"type": "object", "properties": properties, "required": list(properties)}

    # They begin as the mocker's words do, so each token has to be compared with them.
    stop = [f" #{at}".ljust(job.stop_length, "#") for at in range(job.stops)]
    schema = schema_of(job.properties) if job.properties else None
    tools = [{"name": f"tool{at}", "strict": True} for at in range(job.tools)]
    roles = itertools.islice(itertools.cycle(("user", "assistant")), job.messages)
    kind, guide = job.guide or ("json", schema)
    fields: dict[str, Any] = {"max_tokens": job.max_tokens, "n": job.n, "stop": stop, f"guided_{kind}": guide}
    if protocol == "completions":
        fields["prompt"] = [text() for _ in range(job.prompts)]
        fields["logit_bias"] = dict.fromkeys(range(job.biases), -1)
    elif protocol == "chat":
        fields["messages"] = [{"role": role, "content": text()} for role in roles]
        fields["tools"] = [
            {"type": "function", "function": each | {"parameters": schema_of(1)}} for each in tools
        ]
    elif protocol == "anthropic":
        fields = {
            "max_tokens": job.max_tokens,
            "stop_sequences": stop,
            "output_format": schema and {"type": "json_schema", "schema": schema},
            "messages": [{"role": role, "content": text()} for role in roles],
            "tools": [each | {"input_schema": schema_of(1)} for each in tools],
        }
    elif protocol == "smg":
        fields = {
            "max_tokens": job.max_tokens,
            "stop": stop,
            "sampling_config": {"num_return_sequences": job.n},
            "guided_decoding": guide and {"guide_type": _GUIDE_TYPES[kind], "guide": _scalar(guide)},
            "tokenized": {"input_token_ids": draw.choices(range(100, 10_000), k=job.tokens)},
        }
        return smg.GenerateRequest(**fields | (job.extra or {})).SerializeToString()
    else:
        tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
        given = {name: _scalar(each) for name, each in fields.items() if each}
        if protocol == "kserve-grpc":
            fields = {
                "model_name": MODEL,
                "inputs": [tensor | {"contents": {"bytes_contents": [text().encode()]}}],
                "parameters": {name: {_PARAMETER_FIELDS[type(each)]: each} for name, each in given.items()},
            }
            return message_class("ModelInferRequest")(**fields | (job.extra or {})).SerializeToString()
        fields = {"inputs": [tensor | {"data": [text()]}], "parameters": given}
        if job.extra and "inputs" in job.extra:
            job = job._replace(extra={"inputs": [each | {"data": [""]} for each in job.extra["inputs"]]})
    return json.dumps(fields | (job.extra or {})).encode()


class Cost(NamedTuple):
    status: str
    reply: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int


class Server(NamedTuple):
    pid: int
    address: str
    channel: grpc.Channel

    def memory(self, name: str) -> int:
        """0 once the server has died."""
        found = re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return 1024 * int(found[1]) if found else 0

    def send(self, protocol: str, body: bytes) -> tuple[str, str]:
        if protocol in GRPCS:
            try:
                list(self.channel.unary_stream(ROUTES[protocol])(body, timeout=60))
            except grpc.RpcError as error:
                return error.code().name, error.details()
            return "OK", ""
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            try:
                connection.request("POST", ROUTES[protocol], body)
                reply = connection.getresponse()
            except OSError as error:
                return type(error).__name__, ""
            return "OK" if reply.status == 200 else str(reply.status), reply.read().decode()

    def cost(self, protocol: str, job: Job) -> Cost:
        body = body_of(protocol, job)
        clock = ~self.pid << 3 | 2  # As clock_getcpuclockid gives it. /proc counts only in ticks of 10 ms.
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # Resets the peak.
        began, cpu_before = time.perf_counter(), time.clock_gettime(clock)
        status, reply = self.send(protocol, body)
        seconds, cpu_seconds = time.perf_counter() - began, time.clock_gettime(clock) - cpu_before
        return Cost(status, reply, seconds, cpu_seconds, self.memory("VmHWM"))


@contextmanager
def serving() -> Iterator[Server]:
    """A new one for each trial, since memory that an earlier one freed would hide what this one takes."""
    command = ["prlimit", f"--data={MEMORY_CAP}", sys.executable, "-m", "tailrace", "serve", MODEL]
    command += ["--host=127.0.0.1", "--port=0", "--grpc_port=0", "--backend=mocker", "--speedup_ratio=0"]
    with tempfile.TemporaryDirectory() as folder, started(command, Path(folder, "log"), os.environ) as child:
        pattern = r"on http://(\S+) and grpc://(\S+),.*Serving "
        while not (found := re.search(pattern, child.log.read_text(), re.DOTALL)):
            if child.process.poll() is not None:
                raise SystemExit(child.complaint())
            time.sleep(0.05)
        with grpc.insecure_channel(found[2], [("grpc.enable_http_proxy", 0)]) as channel:
            server = Server(child.process.pid, found[1], channel)
            for protocol in ROUTES:  # Imports, threads and the grammars' vocabulary.
                server.cost(protocol, Job(properties=1))
            yield server


def growth(only: str, repeats: int) -> None:
    def measure(job: Job) -> tuple[float, float]:
        costs = [server.cost(protocol, job) for _ in range(repeats)]
        if failed := [each for each in costs if each.status != "OK"]:
            raise SystemExit(f"{name} over {protocol} failed: {failed[0].reply}")
        return 1000 * min(each.cpu_seconds for each in costs), max(each.peak_bytes for each in costs) / MIB

    print("| Usual request | Protocol | CPU | At ten times | Ratio | Peak memory | At ten times |")
    print("|---" * 7 + "|")
    for name, (job, fields, protocols) in _chosen(USUAL, only):
        with serving() as server:
            usual = {}
            for protocol in protocols:
                usual[protocol] = measure(job)
            for protocol, (cpu, peak) in usual.items():
                # A conversation ends with the user's turn.
                sizes = {each: 10 * getattr(job, each) - (each == "messages") for each in fields.split()}
                more_cpu, more_peak = measure(job._replace(**sizes))
                print(
                    f"| {name} | {protocol} | {cpu:.1f} ms | {more_cpu:.1f} ms | {more_cpu / cpu:.1f} "
                    f"| {peak:.0f} MiB | {more_peak:.0f} MiB |"
                )


def refusals(only: str, explain: bool) -> bool:
    """Whether all were refused, by a server that then still answered."""
    print("\n| Past a limit | Protocol | Status | Time | CPU | Peak memory |")
    print("|---" * 6 + "|")
    all_held = True
    for name, (make_job, protocols) in _chosen(EXCESSIVE, only):
        with serving() as server:
            for protocol in protocols:
                cost = server.cost(protocol, make_job())
                print(
                    f"| {name} | {protocol} | {cost.status} | {1000 * cost.seconds:.0f} ms "
                    f"| {1000 * cost.cpu_seconds:.0f} ms | {cost.peak_bytes / MIB:.0f} MiB |",
                    *[cost.reply[:160]] * explain,
                )
                if cost.status not in REFUSALS or server.cost(protocol, Job()).status != "OK":
                    print(f"That was no refusal, or the server no longer answers: {cost.reply:.300}")
                    all_held = False
                    break
    return all_held


def _chosen(trials: dict[str, Any], only: str) -> list[tuple[str, Any]]:
    return [(name, trial) for name, trial in trials.items() if re.search(only, name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regex for the names of the trials to run")
    parser.add_argument("--repeats", type=int, default=7, help="of each request, whose least CPU time counts")
    parser.add_argument("--explain", action="store_true", help="prints each refusal's text")
    options = parser.parse_args()
    growth(options.only, options.repeats)
    sys.exit(not refusals(options.only, options.explain))


if __name__ == "__main__":
    main()
