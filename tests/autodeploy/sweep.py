"""Every causal architecture of transformers, served at toy size and compared with transformers in float32.

`python -m tests.autodeploy.sweep` rewrites docs/supported-models.md. With model types, it only prints.
"""

import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers

from tailrace import LLM, CheckpointError, SamplingParams
from tests.autodeploy.toys import ARCHITECTURES, VOCABULARY, NotRunnable, save_toy, true_logprobs

PAGE = Path(__file__).parents[2] / "docs/supported-models.md"
TOLERANCE = 2e-3
# After a padding token, some models number positions differently with their own cache than without.
PARAMS = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=20, logit_bias=dict.fromkeys(range(20), -100))


class Result(NamedTuple):
    outcome: str
    note: str = ""
    error: float = 0


def largest_error(llm, truth):
    """Of logprobs: prompts cut into chunks that share their steps with decoding, and then a cache hit."""
    random = np.random.default_rng(0)
    prompts = [random.integers(20, VOCABULARY - 20, length).tolist() for length in (3, 70, 33)]
    outputs = llm.generate(prompts, replace(PARAMS, prompt_logprobs=20))
    outputs.append(llm.generate(prompts[1], PARAMS))
    errors = []
    for output in outputs:
        (choice,) = output.outputs
        expected = true_logprobs(truth, output.prompt_token_ids + choice.token_ids[:-1])
        scored = choice.prompt_logprobs[1:] + choice.logprobs
        for row, scores in zip(expected[-len(scored) :], scored, strict=True):
            errors += [abs(score.logprob - float(row[token])) for token, score in scores.items()]
    return float(np.max(errors))


def serve(folder, **options):
    small = {"skip_tokenizer_init": True, "max_num_tokens": 24, "max_batch_size": 4, "device": "cpu"}
    return LLM(folder, backend="autodeploy", **small | options)


def try_architecture(model_type):
    with tempfile.TemporaryDirectory() as folder:
        try:
            truth = save_toy(model_type, folder)
        except NotRunnable as error:
            return Result("not built", str(error))
        try:
            llm = serve(folder)
        except CheckpointError as error:
            return Result("refused", str(error).replace(folder, "the toy"))
        with llm:
            deployment = llm._service._engine._backend.deployment
            try:
                error = largest_error(llm, truth)
            except Exception as problem:
                return Result("WRONG", repr(problem))
    if not error <= TOLERANCE:
        return Result("WRONG", deployment.why_not_paged, error)
    if isinstance(deployment.way, list):
        return Result("paged", "", error)
    slowly = "" if deployment.way.resumes == "in chunks" else f"; resumed {deployment.way.resumes}"
    return Result("own cache", deployment.why_not_paged + slowly, error)


def page(results):
    counts = Counter(result.outcome for result in results.values())
    served, built = counts["paged"] + counts["own cache"], len(results) - counts["not built"]
    largest = max(result.error for result in results.values())
    lines = [
        "# Supported models",
        "",
        f"[Autodeploy](autodeploy.md) serves {served} of the {built} causal architectures that transformers",
        f"{transformers.__version__} itself runs at toy size ({served / built:.0%}), out of {len(results)}.",
        "",
        "`python -m tests.autodeploy.sweep` writes this page. It builds each with random weights, and",
        "compares logprobs with transformers in float32 through chunked prefill, cached decoding and mixed",
        f"batches. The bound is {TOLERANCE:g}, and the largest error {largest:.1g}.",
    ]
    for outcome, title in [
        ("WRONG", "Wrong"),
        ("paged", "On paged attention"),
        ("own cache", "With a cache for each sequence"),
        ("refused", "Refused"),
        ("not built", "Not run by transformers at toy size, and so untested on autodeploy"),
    ]:
        names = [name for name, result in results.items() if result.outcome == outcome]
        lines += ["", f"## {title} ({len(names)})", ""] if names else []
        if outcome in ("own cache", "refused"):
            groups = {}
            for name in names:
                groups.setdefault(_reason(name, results[name]), []).append(f"`{name}`")
            lines += ["| Model types | Why |", "|---|---|"]
            lines += [f"| {', '.join(group)} | {reason} |" for reason, group in groups.items()]
        elif names:
            lines.append(", ".join(f"`{name}`" for name in names))
    return "\n".join(lines) + "\n"


def _reason(name, result):
    note = result.note.replace(ARCHITECTURES[name], "It").split(". ")[0].replace("|", "/")
    note = "its logits differ when paged" if note.startswith("its logits") else note
    return "its code fails when paged" if result.outcome == "own cache" and "Error:" in note else note


def main(names):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    results = {}
    for name in names or ARCHITECTURES:
        results[name] = result = try_architecture(name)
        print(f"{name:26} {result.outcome:10} {result.error:.0e} {result.note}", flush=True)
    if not names:
        PAGE.write_text(page(results))
    return any(result.outcome == "WRONG" for result in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
