"""Mean KL divergence from the fp32 model on real text, for every engine on the same token ids."""

import hashlib
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks import options
from benchmarks.engines import OURS, WORKER_PEERS
from benchmarks.models import CHECKPOINTS, FORMATS, USUAL_FORMATS, checkpoint_folder
from benchmarks.report import write_report
from benchmarks.results import Accuracy

# The parts of Python's reference manual that are mostly prose.
TOPICS = ("objects", "execmodel", "exceptions", "types")
ROWS_AT_ONCE = 64


def main() -> None:
    parser = options.make_parser(__doc__)
    options.add_choices(parser, "--models", CHECKPOINTS, ["360M", "1.7B"])
    options.add_choices(parser, "--formats", FORMATS, USUAL_FORMATS)
    options.add_choices(parser, "--engines", OURS + WORKER_PEERS, ["tailrace", *WORKER_PEERS])
    parser.add_argument("--tokens", type=options.count, default=1024, help="the length of the text")
    args = parser.parse_args()
    engines, recorder = options.begin(args)

    for model in args.models:
        ids = prose_ids(model, args.tokens)
        reference = fp32_logits(model, ids, engines.peers.folder / "references")
        for format in args.formats:
            for name in (name for name in args.engines if engines.supports(name, format)):
                with engines.start(name, model, format) as worker, tempfile.TemporaryDirectory() as scratch:
                    recorder.run.versions[name] = worker.version()
                    worker.save_logits(ids, path := Path(scratch) / "logits.npy")
                    divergences = kl_divergences(reference, np.load(path))
                mean, error = float(divergences.mean()), float(divergences.std() / np.sqrt(len(ids)))
                recorder.run.accuracies.append(Accuracy(model, format, name, len(ids), mean, error))
                recorder.save()
                print(f"{model} {format} {name}: {mean:.3g} ± {error:.2g}", file=sys.stderr)
    write_report(recorder.runs, recorder.path)


def prose_ids(model: str, count: int) -> list[int]:
    paragraphs = (" ".join(part.split()) for topic in TOPICS for part in topics[topic].split("\n\n"))
    tokenizer = Tokenizer.from_file(str(checkpoint_folder(model) / "tokenizer.json"))
    ids: list[int] = tokenizer.encode("\n\n".join(paragraphs)).ids
    if len(ids) < count:
        raise SystemExit(f"The text has only {len(ids)} tokens.")
    return ids[:count]


def fp32_logits(model: str, ids: list[int], cache: Path) -> NDArray[np.float32]:
    """From transformers, so that the reference shares no code with any engine's kernels."""
    path = cache / f"{model}-{hashlib.sha256(repr(ids).encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        import torch
        from transformers import AutoModelForCausalLM

        network = AutoModelForCausalLM.from_pretrained(checkpoint_folder(model), dtype=torch.float32)
        cache.mkdir(parents=True, exist_ok=True)
        with torch.inference_mode():
            np.save(draft := path.with_suffix(".draft.npy"), network(torch.tensor([ids])).logits[0].numpy())
        draft.rename(path)
    return np.asarray(np.load(path))


def kl_divergences(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """KL(reference ‖ logits) in nats, for each row, over the whole vocabulary."""
    if reference.shape != logits.shape:
        raise ValueError(f"Expected logits of shape {reference.shape}, got {logits.shape}")
    parts = []
    for start in range(0, len(reference), ROWS_AT_ONCE):
        expected, actual = (_log_softmax(each[start : start + ROWS_AT_ONCE]) for each in (reference, logits))
        parts.append((np.exp(expected) * (expected - actual)).sum(axis=1))
    return np.concatenate(parts)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


if __name__ == "__main__":
    main()
