"""One commit of a hub repository: decides what the cache lacks, and uses the network only for that."""

import logging
import os
from collections.abc import Collection, Sequence

from tailrace.checkpoint import hub_client
from tailrace.checkpoint.gguf.file_names import choose_model, matching, models_among, parts_of
from tailrace.checkpoint.hub_cache import RepoCache
from tailrace.errors import CheckpointError

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_WITHOUT_TOKENIZER_JSON = ("vocab.json", "merges.txt")
_WEIGHT_ENTRY_POINTS = ("model.safetensors", "model.safetensors.index.json")


class HubSnapshot:
    """The cache cannot tell a file that was never fetched from one that does not exist, so a
    snapshot counts as whole only against the hub's list of files, which is kept beside it."""

    def __init__(self, name: str, revision: str, quant: str | None = None) -> None:
        """`quant` picks out one of the repository's GGUF models."""
        if not revision.isprintable() or {"", ".", ".."} & set(revision.split("/")):
            raise CheckpointError(f"{revision!r} is not a branch, tag or commit of {name}.")
        self.name = name
        self._revision = revision
        self._cache = RepoCache(name)
        resolved = self._resolve(revision) if quant is None else self._resolve_quant(revision, quant)
        self._commit, self._listing, self._is_unrecorded = resolved
        self.folder = self._cache.snapshot(self._commit)
        self.gguf_file = None if quant is None else choose_model(name, self._listing, quant)
        if quant is None:
            self.fetch(_small_files(self._listing))

    def file_names(self) -> Collection[str]:
        return self._listing

    def all_file_names(self) -> Collection[str]:
        if self._is_unrecorded:
            return self._listing
        if (listing := self._cache.listing(self._commit)) is None:
            _, listing = hub_client.list_files(self.name, self._commit)
            self._is_unrecorded = True
        self._listing = listing
        return listing

    def has_file(self, name: str) -> bool:
        if name in self._listing or self._cache.is_known_absent(self._commit, name):
            return name in self._listing
        return name in self.all_file_names()

    def missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not os.path.isfile(self.folder / name)]

    def read_range(self, name: str, start: int, stop: int) -> tuple[bytes, int]:
        """A part of a file that is not cached, and the size of the whole file."""
        return hub_client.read_range(self.name, self._commit, name, start, stop)

    def fetch(self, names: Sequence[str]) -> None:
        if missing := self.missing(names):
            hub_client.download(self.name, self._commit, missing, self._cache.root)
        # Only now: other clients trust a ref to lead to a snapshot, and a failure must not pin a commit.
        if self._is_unrecorded and self.folder.is_dir():
            self._cache.record(self._revision, self._commit, self._listing)
            self._is_unrecorded = False

    def _resolve(self, revision: str) -> tuple[str, Collection[str], bool]:
        """The commit, its files, and whether the hub has just been asked for them."""
        cached = self._cache.commit_of(revision)
        if cached and (listing := self._cache.recorded_listing(cached)) is not None:
            return cached, listing, False
        present = self._cached_files(cached) if cached else set()
        if cached and not self._unknown_files(cached, present):
            return cached, present, False
        if cached and (listing := self._cache.listing(cached)) is not None:
            return cached, listing, False
        try:
            commit, listing = hub_client.list_files(self.name, revision)
        except CheckpointError as error:
            # A cache filled by an older client and carried to a machine without a network, or
            # without the token, is all that its owner has.
            if not cached or not (
                present & {"tokenizer.json", "adapter_model.safetensors", *_WEIGHT_ENTRY_POINTS}
                or models_among(present)
            ):
                raise
            if needed := ", ".join(self._unknown_settings_files(cached, present)):
                if not hub_client.offline_switch():
                    raise CheckpointError(
                        f"{error} The cached copy has no {needed}, which would change the results if the "
                        "repository has them. Set HF_HUB_OFFLINE=1 to use the cached copy as it is."
                    ) from error
                logger.warning("Using the cached copy of %s as it is. It has no %s.", self.name, needed)
            return cached, present, False
        return commit, listing, True

    def _resolve_quant(self, revision: str, quant: str) -> tuple[str, Collection[str], bool]:
        """A GGUF model's name tells all of its files, so the cache needs no list to show that it is whole."""
        if cached := self._cache.commit_of(revision):
            listing = self._cache.listing(cached)
            if listing is not None and matching(listing, quant):
                return cached, listing, False
            present = self._cached_files(cached)
            found = matching(present, quant)
            if found and present.issuperset(parts_of(found[0])):
                return cached, present, False
        # Quantizations are often added to a repository later, so a cached list that lacks one is not final.
        commit, listing = hub_client.list_files(self.name, revision)
        return commit, listing, True

    def _cached_files(self, commit: str) -> set[str]:
        folder = self._cache.snapshot(commit)
        return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}

    def _unknown_files(self, commit: str, present: set[str]) -> list[str]:
        """Files that a load would read, and that are neither cached nor known to be absent."""
        wanted = [*_SMALL_FILES, "adapter_config.json"]
        if "tokenizer.json" not in present:
            wanted += _WITHOUT_TOKENIZER_JSON
        if present.isdisjoint(_WEIGHT_ENTRY_POINTS):
            wanted += _WEIGHT_ENTRY_POINTS
        return [
            name for name in wanted if name not in present and not self._cache.is_known_absent(commit, name)
        ]

    def _unknown_settings_files(self, commit: str, present: set[str]) -> list[str]:
        """The unknown files without which the model would load, but might give other results.

        An adapter is not among them. transformers asks for one only if PEFT is installed, so its caches
        often say nothing of one, and it then runs the same weights as we do.
        """
        has_weights = any(name.startswith(("model.safetensors", "pytorch_model")) for name in present)
        if not has_weights and "tokenizer.json" not in present:
            return []  # A GGUF model or an adapter, which uses none of these files.
        needed = {*_SMALL_FILES, *_WITHOUT_TOKENIZER_JSON}
        # A tokenizer's loader asks for these together, and behind a mirror it cannot record an absence.
        if "tokenizer_config.json" in present:
            needed -= {"special_tokens_map.json", "added_tokens.json", "chat_template.jinja"}
        # Only the loaders of encoders ask for modules.json.
        is_encoder = "modules.json" in present or self._cache.is_known_absent(commit, "modules.json")
        if is_encoder or not has_weights:
            needed.remove("generation_config.json")
        return [name for name in self._unknown_files(commit, present) if name in needed]


def _small_files(listing: Collection[str]) -> list[str]:
    wanted = _SMALL_FILES if "tokenizer.json" in listing else _SMALL_FILES + _WITHOUT_TOKENIZER_JSON
    return sorted(
        name
        for name in listing
        if name in wanted
        or (os.path.dirname(name) == "additional_chat_templates" and name.endswith(".jinja"))
    )
