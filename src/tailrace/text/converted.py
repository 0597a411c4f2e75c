"""Loads any tokenizer that transformers can build, by converting it. Needs the autodeploy extra."""

import json
import tempfile
from pathlib import Path

import transformers

from tailrace.checkpoint import Settings, is_present, read_text
from tailrace.checkpoint.files import check_text_files
from tailrace.errors import CheckpointError
from tailrace.text.chat_template import template_files
from tailrace.text.pipeline import SKIP_ADVICE, read_merges
from tailrace.text.tokenizer import Tokenizer


def load_through_transformers(folder: Path, chat_template: str | None, trusts_code: bool) -> Tokenizer:
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
    except Exception as error:  # The tokenizer classes share no exception type.
        check_text_files(folder)
        raise CheckpointError(
            f"transformers cannot load the tokenizer in {folder}: {error!s:.300} {SKIP_ADVICE}"
        ) from None
    if not hasattr(theirs, "backend_tokenizer"):
        raise CheckpointError(
            f"{type(theirs).__name__} is written in Python, which is not supported. {SKIP_ADVICE}"
        )
    if not is_present(folder / "tokenizer.json") and is_present(folder / "merges.txt"):
        _check_merges(folder / "merges.txt")
    if len(theirs) <= len(theirs.all_special_ids) + 1:  # With no files, transformers builds a default.
        raise CheckpointError(f"{folder} has no tokenizer files. {SKIP_ADVICE}")
    # chat_template.json is the processor's template, which is the one that handles images.
    older = Settings.read_if_present(folder / "chat_template.json").value("chat_template", str | None, None)
    templates = theirs.chat_template if older is None or (folder / "chat_template.jinja").exists() else older
    if isinstance(templates, dict):
        templates = [{"name": name, "template": text} for name, text in templates.items()]
    settings = {
        **{role: token for role, token in theirs.special_tokens_map.items() if isinstance(token, str)},
        "tokenizer_class": "TokenizersBackend",
        "split_special_tokens": theirs.split_special_tokens,
        "chat_template": templates,
    }
    with tempfile.TemporaryDirectory() as scratch:
        theirs.backend_tokenizer.save(f"{scratch}/tokenizer.json", pretty=False)
        Path(scratch, "tokenizer_config.json").write_text(json.dumps(settings))
        # The template files are copied as we read them, because transformers keeps a byte order mark.
        for path in template_files(folder).values():
            copy = scratch / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(read_text(path), "utf-8")
        try:
            return Tokenizer.load(Path(scratch), chat_template)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(scratch, str(folder))) from None


def _check_merges(path: Path) -> None:
    """Rejects CR line endings, with which transformers silently loads no merges at all."""
    if read_merges(path) and b"\r" in path.read_bytes().replace(b"\r\n", b"").rstrip():
        raise CheckpointError(f"{path} is read by transformers, so its lines must end in LF or CRLF, not CR.")
