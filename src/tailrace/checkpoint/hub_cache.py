"""The Hugging Face cache on disk, read without huggingface_hub, whose import is slow."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from tailrace.checkpoint.files import read_json
from tailrace.errors import CheckpointError

COMMIT = re.compile(r"[0-9a-f]{40}")


def cache_root() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    root = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(root))).absolute()


class RepoCache:
    """One repository's part of the cache. A file appears in a snapshot only once it is whole."""

    def __init__(self, repo: str) -> None:
        self.root = cache_root()
        self._folder = self.root / f"models--{repo.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        if COMMIT.fullmatch(revision):
            return revision
        try:
            commit = (self._folder / "refs" / revision).read_text().strip()
        except (OSError, ValueError):
            return None
        return commit if COMMIT.fullmatch(commit) else None

    def listing(self, commit: str) -> frozenset[str] | None:
        """The commit's files on the hub, if huggingface_hub (`trees`) or we have recorded them."""
        for keeper in ("trees", "tailrace"):
            try:
                files = read_json(self._folder / keeper / f"{commit}.json").get("files")
            except CheckpointError:
                continue
            if isinstance(files, dict | list) and all(isinstance(name, str) for name in files):
                return frozenset(files)
        return None

    def is_known_absent(self, commit: str, name: str) -> bool:
        """Whether a client has asked the hub for this file and been told that there is none."""
        return os.path.exists(self._folder / ".no_exist" / commit / name)

    def record(self, revision: str, commit: str, listing: Collection[str]) -> None:
        """Lets the next start do without the network. A read-only cache only loses that."""
        try:
            _replace(self._folder / "tailrace" / f"{commit}.json", json.dumps({"files": sorted(listing)}))
            if revision != commit:
                _replace(self._folder / "refs" / revision, commit)
        except OSError:
            return


def _replace(path: Path, text: str) -> None:
    """Atomic, because several servers may start on one cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    draft.write_text(text)
    draft.replace(path)
