"""What the Hugging Face cache has of a repository. Nothing here uses the network.

huggingface_hub is imported late, so that a local model does without it. Its `HfApi` doubles the time of
that import, so the calls that need it come second to `try_to_load_from_cache`.
"""

import itertools
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tailrace.checkpoint.settings import Settings
from tailrace.errors import CheckpointError

COMMIT = re.compile(r"[0-9a-f]{40}")


def cache_root() -> Path:
    from huggingface_hub import constants

    # The library reads the variable once, on import, and a program may set it later.
    root = os.environ.get("HF_HUB_CACHE") or constants.HF_HUB_CACHE
    return Path(os.path.expandvars(os.path.expanduser(root))).absolute()


class RepoCache:
    """One repository's part of the cache. A file appears in a snapshot only once it is complete."""

    def __init__(self, repo: str) -> None:
        self.root = cache_root()
        self._repo = repo
        self._folder = self.root / f"models--{repo.replace('/', '--')}"
        self._records = self._folder / "tailrace"

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        from huggingface_hub import errors, try_to_load_from_cache

        if COMMIT.fullmatch(revision):
            return revision
        # A GGUF model or an adapter has no config.json, but any cached file leads to its snapshot.
        recorded = (name for path in self._records.glob("*.json") for name in _read_record(path) or ())
        with suppress(errors.RevisionResolutionError, OSError, ValueError):
            for name in itertools.chain(["config.json"], recorded):
                if isinstance(path := try_to_load_from_cache(self._repo, name, self.root, revision), str):
                    return Path(path).parents[name.count("/")].name
            from huggingface_hub import resolve_revision

            found = resolve_revision(
                self._repo, revision=revision, cache_dir=self.root, local_files_only=True
            )
            return found.resolved if COMMIT.fullmatch(found.resolved) else None
        return None

    def recorded_listing(self, commit: str) -> frozenset[str] | None:
        """The commit's files on the hub, if an earlier start has recorded them."""
        return _read_record(self._records / f"{commit}.json")

    def listing(self, commit: str) -> frozenset[str] | None:
        """Our record, or else the list that `snapshot_download` keeps, which is recorded for next time."""
        if (listing := self.recorded_listing(commit)) is not None:
            return listing
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            tree = get_cached_repo_tree(self._repo, revision=commit, cache_dir=self.root)
        except (errors.CachedRepoTreeNotFoundError, ValueError):
            return None
        listing = frozenset(file.path for file in tree)
        self.record(commit, commit, listing)
        return listing

    def is_known_absent(self, commit: str, name: str) -> bool:
        """Whether a client has asked the hub for this file and been told that there is none."""
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        try:
            return try_to_load_from_cache(self._repo, name, self.root, commit) is _CACHED_NO_EXIST
        except (OSError, ValueError):
            return False

    def record(self, revision: str, commit: str, listing: Collection[str]) -> None:
        """Lets the next start do without the network. A read-only cache only loses that."""
        with suppress(OSError):
            _replace(self._records / f"{commit}.json", json.dumps({"files": sorted(listing)}))
            # The library writes no ref for downloads by commit, and has no call that sets one.
            if revision != commit:
                _replace(self._folder / "refs" / revision, commit)


def _read_record(path: Path) -> frozenset[str] | None:
    try:
        return frozenset(Settings.read(path).value("files", list[str]))
    except CheckpointError:
        return None


def _replace(path: Path, text: str) -> None:
    """Atomic, because several servers may start on one cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    temporary.write_text(text)
    temporary.replace(path)
