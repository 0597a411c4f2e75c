"""The speed of decoding under a JSON schema, and of a free stream beside it, against no constraint."""

import argparse
import time

from benchmarks.summary import Spread
from benchmarks.workloads import rotations
from tailrace import LLM, GuidedDecodingParams, SamplingParams

PROMPT = "The cities of Europe, with their populations and a sentence on each, as JSON:\n"
TOKENS = 48
CITY = {"name": {"type": "string"}, "population": {"type": "integer"}, "about": {"type": "string"}}
SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": CITY, "required": list(CITY), "additionalProperties": False},
}
FREE = SamplingParams(max_tokens=TOKENS, ignore_eos=True)
GUIDED = SamplingParams(max_tokens=TOKENS, guided_decoding=GuidedDecodingParams(json=SCHEMA))
CASES = {"One stream": ([FREE], [GUIDED]), "A free stream beside it": ([FREE, FREE], [FREE, GUIDED])}


def seconds(llm: LLM, params: list[SamplingParams]) -> float:
    began = time.perf_counter()
    outputs = llm.generate([PROMPT] * len(params), params, use_tqdm=False)
    if any(each.outputs[0].length != TOKENS for each in outputs):
        raise SystemExit("A request ended early.")
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    with LLM(args.model, quantization=args.quantization, speculative_config=None) as llm:
        seconds(llm, [GUIDED])
        for name, pair in CASES.items():
            times: list[list[float]] = [[], []]
            for order in rotations(range(2), args.rounds):
                for index in order:
                    times[index].append(seconds(llm, pair[index]))
            print(f"{name}: {Spread.of_ratios(*times).text(unit='×')} the speed with no constraint")


if __name__ == "__main__":
    main()
