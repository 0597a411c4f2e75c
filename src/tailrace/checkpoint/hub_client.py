"""Every network call to the hub. huggingface_hub is imported only when one is made."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tailrace.checkpoint.hub_cache import COMMIT
from tailrace.errors import CheckpointError

# A rate limit is waited out. An unreachable hub fails at once, so that a cached copy can be used.
_REQUEST_SETTINGS: dict[str, Any] = {
    "timeout": 20,
    "follow_redirects": True,
    "retry_on_status_codes": 429,
    "retry_on_exceptions": (),
}
_TOKEN_ADVICE = "set HF_TOKEN to a token that has access"


def list_files(repo: str, revision: str) -> tuple[str, frozenset[str]]:
    """The commit that `revision` stands for now, and its files."""
    with _hub_call(repo, revision, f"look up {repo}"):
        from huggingface_hub import ModelInfo, constants, utils

        # The request of `HfApi.model_info`, which does not retry.
        url = f"{_endpoint() or constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}"
        reply = utils.http_backoff("GET", url, headers=utils.build_hf_headers(), **_REQUEST_SETTINGS)
        utils.hf_raise_for_status(reply)
        info = ModelInfo(**reply.json())
        if not COMMIT.fullmatch(info.sha or "") or info.siblings is None:
            raise ValueError("the reply has no commit or no list of files")
        return str(info.sha), frozenset(sibling.rfilename for sibling in info.siblings)


def download(repo: str, commit: str, names: Sequence[str], cache_root: Path) -> None:
    """One file at a time in the caller's thread, so that Ctrl-C stops it. Each shows a progress bar."""
    for name in names:
        with _hub_call(repo, commit, f"download {name} of {repo}"):
            from huggingface_hub import hf_hub_download

            hf_hub_download(repo, name, revision=commit, cache_dir=cache_root, endpoint=_endpoint())


def read_range(repo: str, commit: str, name: str, start: int, stop: int) -> tuple[bytes, int]:
    """The bytes from `start` to `stop` or to the file's end, and the file's size. Nothing is cached."""
    with _hub_call(repo, commit, f"download {name} of {repo}"):
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, utils

        url = hf_hub_url(repo, name, revision=commit, endpoint=_endpoint())
        headers = utils.build_hf_headers()
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with utils.http_stream_backoff("GET", url, headers=headers, **_REQUEST_SETTINGS) as reply:
            utils.hf_raise_for_status(reply)
            # A mirror that knows no ranges sends the whole file, of which we read only what we need.
            is_part = reply.status_code == 206
            skipped, data = 0 if is_part else start, bytearray()
            for chunk in reply.iter_bytes():
                data += chunk[skipped:]
                skipped = max(0, skipped - len(chunk))
                if len(data) >= stop - start:
                    break
        stated = reply.headers.get("Content-Range" if is_part else "Content-Length", "").rpartition("/")[2]
        size = int(stated) if stated.isdigit() else get_hf_file_metadata(url, endpoint=_endpoint()).size
        if size is None or len(data) < min(stop, size) - start:
            raise ValueError("the reply is cut short, or does not give the file's size")
        return bytes(data[: stop - start]), size


def offline_switch() -> str | None:
    """The environment variable that forbids the network, if one is on."""
    for switch in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if os.environ.get(switch, "").upper() in ("1", "ON", "YES", "TRUE"):
            return switch
    return None


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


@contextmanager
def _hub_call(repo: str, revision: str, action: str) -> Iterator[None]:
    if switch := offline_switch():
        raise CheckpointError(f"Cannot {action}: the cache is not enough, and {switch} is set.")
    from huggingface_hub import constants

    # Put back afterwards: the program that hosts us may use the library too.
    was_disabled, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield
    except Exception as error:  # The HTTP and Xet libraries below it each raise their own kinds.
        raise CheckpointError(f"Cannot {action}: {_reason(error, repo, revision)}.") from error
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = was_disabled


def _reason(error: BaseException, repo: str, revision: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated. Accept its terms at https://huggingface.co/{repo} and {_TOKEN_ADVICE}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such folder here and no such model on the hub. If it is private, {_TOKEN_ADVICE}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision '{revision}'"
    if isinstance(error, errors.EntryNotFoundError):
        return "the repository has no such file"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        advice = f". Check the name, and {_TOKEN_ADVICE}" if status in (401, 403, 404) else ""
        return f"the hub answered with HTTP {status}{advice}"
    detail = f"{type(error).__name__}: {str(error).rstrip('.')}"
    if type(error).__module__.startswith("http") or isinstance(error, ConnectionError):
        return f"{_endpoint() or 'huggingface.co'} cannot be reached ({detail})"
    return detail
