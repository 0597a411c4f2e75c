"""`tailrace serve` and llama-server, each alone and with the same draft model, on the prompts for chat."""

from contextlib import ExitStack

from benchmarks import options
from benchmarks.client import run_clients
from benchmarks.models import MODELS
from benchmarks.servers import Server, llama_server, tailrace_server
from benchmarks.speculation import CHAT
from benchmarks.summary import Spread
from benchmarks.table import markdown_table
from benchmarks.workloads import rotations

OURS = "Tailrace, draft"


def decode_rate(server: Server, text: str, tokens: int) -> float:
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "temperature": 0}
    _, (stream,) = run_clients(server.port, [[request]])
    return (stream.output_tokens - 1) / (stream.arrivals[-1] - stream.arrivals[0])


def main() -> None:
    parser = options.make_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="1.7B")
    options.add_round_flags(parser)
    args = parser.parse_args()
    engines, _ = options.begin(args)
    draft, ours = engines.peers.gguf("135M", "q8_0"), engines.tailrace_options(args.model, "bf16")
    drafting = {"speculative_config": {"decoding_type": "Draft_Target", "speculative_model": str(draft)}}
    flags = ("--spec-type", "draft-simple", "--spec-draft-model", str(draft))
    starters = {
        "llama.cpp": lambda: llama_server(engines, args.model, "bf16", 1, 1024),
        "llama.cpp, draft": lambda: llama_server(engines, args.model, "bf16", 1, 1024, *flags),
        "Tailrace": lambda: tailrace_server(ours, engines.peers.log("tailrace-server")),
        OURS: lambda: tailrace_server(ours | drafting, engines.peers.log("tailrace-draft")),
    }
    rows = []
    with ExitStack() as stack:
        servers = {name: stack.enter_context(start()) for name, start in starters.items()}
        for server in servers.values():
            decode_rate(server, "Count to ten.", 8)
        for prompt, text in CHAT.items():
            rates: dict[str, list[float]] = {name: [] for name in servers}
            for order in rotations(list(servers), args.rounds):
                for name in order:
                    rates[name].append(decode_rate(servers[name], text, 96 // args.shrink))
            ratios = (Spread.of_ratios(rates[OURS], rates[name]) for name in ("Tailrace", "llama.cpp, draft"))
            speeds = (Spread.of(each).text(1) for each in rates.values())
            rows.append([prompt, *speeds, *(each.text(2, "×") for each in ratios)])
    print(markdown_table(["Tokens/s", *starters, "Against ourselves", "Against llama.cpp"], rows))


if __name__ == "__main__":
    main()
