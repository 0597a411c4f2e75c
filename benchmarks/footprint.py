"""What `tailrace serve` costs on a hub checkpoint: time to the first token, peak memory and idle CPU."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

import tailrace
from benchmarks import options
from benchmarks.client import completion, run_clients
from benchmarks.models import CHECKPOINTS, FORMATS, Shape, checkpoint_folder
from benchmarks.servers import Server, tailrace_server
from benchmarks.summary import Spread
from benchmarks.table import markdown_table
from benchmarks.workloads import Workload

CHAT = {"messages": [{"role": "user", "content": "Describe a river."}], "max_tokens": 64, "temperature": 0}
LONG_PROMPTS = Workload(8, 1024, 32, "output")
KV_VALUE_BYTES = 2


def main() -> None:
    parser = options.make_parser(__doc__)
    parser.add_argument("--model", choices=CHECKPOINTS, default="135M", help="SmolLM2's are named by size")
    parser.add_argument(
        "--format", choices=FORMATS, help="serves a GGUF file in place of the hub's checkpoint"
    )
    parser.add_argument("--starts", type=options.count, default=7, help="timed, after one that is not")
    parser.add_argument("--idle_seconds", type=options.count, default=10, help="to watch the idle server")
    parser.add_argument("--shrink", type=options.count, default=1, help="divides the long prompts")
    args = parser.parse_args()
    args.safetensors |= args.format is None
    engines, recorder = options.begin(args)
    recorder.run.versions["tailrace"] = tailrace.__version__
    settings = engines.tailrace_options(args.model, args.format or "bf16")
    log, files = engines.peers.log("tailrace-server"), checkpoint_folder(args.model).glob("*.safetensors")
    weight_bytes = sum(
        file.stat().st_size for file in (files if args.safetensors else [Path(settings["model"])])
    )
    shape = Shape.of(args.model)
    block_bytes = tailrace.KvCacheConfig().tokens_per_block * shape.kv_values_per_token * KV_VALUE_BYTES

    # The first start fills the page cache.
    starts = [seconds_to_first_token(settings, log) for _ in range(args.starts + 1)][1:]
    recorder.add(part="start", model=args.model, seconds=starts)
    rows = [["Command to first token", Spread.of(starts).text(unit=" s"), ""]]

    batch = LONG_PROMPTS.shrunk(args.shrink)
    long_requests = [completion(prompt, batch.new_tokens) for prompt in batch.fresh_prompts(shape.vocab_size)]
    with tailrace_server(settings, log) as server:
        for load, requests in {"A short chat": [CHAT], batch.describe(): long_requests}.items():
            kv_bytes = most_blocks_in_use(server, requests) * block_bytes
            peak, bound = peak_resident_bytes(server.process.pid), 1.15 * weight_bytes + kv_bytes + 150e6
            sizes = {"peak_bytes": peak, "weight_bytes": weight_bytes, "kv_bytes": kv_bytes}
            recorder.add(part="memory", model=args.model, load=load, **sizes)
            rows.append([f"Peak memory: {load.lower()}", f"{peak / 1e6:.0f} MB", f"{bound / 1e6:.0f} MB"])
        time.sleep(1)
        percent = psutil.Process(server.process.pid).cpu_percent(args.idle_seconds)
    recorder.add(part="idle", model=args.model, seconds=args.idle_seconds, percent_of_a_core=percent)
    rows.append(["Idle CPU", f"{percent:.1f}% of a core", ""])
    print(f"{CHECKPOINTS[args.model]}, {recorder.run.setting.describe()}\n")
    print(markdown_table(["", "Measured", "1.15 × weights + KV in use + 150 MB"], rows))


def seconds_to_first_token(settings: dict[str, Any], log: Path) -> float:
    with tailrace_server(settings, log) as server:
        _, (stream,) = run_clients(server.port, [[{**CHAT, "max_tokens": 4}]])
        return stream.arrivals[0] - server.started


def most_blocks_in_use(server: Server, requests: list[dict[str, Any]]) -> int:
    """Sends the requests at once, and watches the server's metrics until they end."""
    most = 0
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(run_clients, server.port, [[request] for request in requests])
        while wait([load], timeout=0.05).not_done:
            families = text_string_to_metric_families(server.get("/metrics") or "")
            gauge = next(each for each in families if each.name == "tailrace_kv_cache_blocks_in_use")
            most = max(most, int(gauge.samples[0].value))
        load.result()
    return most


def peak_resident_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    main()
