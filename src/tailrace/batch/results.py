"""The results file, which is also all that a job remembers.

A result's id names the job's model and the row that it answers. Lines are only ever appended, so a kill
leaves at worst a part of the last one.
"""

import codecs
import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from tailrace.batch.rows import Row
from tailrace.bench.output_files import writing_to
from tailrace.config import LlmArgs, ModelSpec
from tailrace.errors import ConfigError

# The other options change only speed and memory, so a job may resume with other values for them.
_OPTIONS_THAT_CHANGE_ANSWERS = (
    *("model", "revision", "tokenizer", "tokenizer_revision", "skip_tokenizer_init", "chat_template"),
    *("tool_parser", "reasoning_parser", "generation_config", "backend", "modeling_v2", "dtype"),
    *("quantization", "kv_cache_config.dtype", "lora_config", "max_seq_len"),
)
_ID_START = "batch_req_"


class Reply(NamedTuple):
    """What the HTTP API gave for the row with this key."""

    key: str
    status: int
    body: bytes


class _Earlier(msgspec.Struct):
    id: str
    error: Any


class Results:
    """`open_results` makes it."""

    def __init__(self, path: Path, file: BinaryIO, rows: Sequence[Row], spec: ModelSpec) -> None:
        self.errors = 0
        self.open_rows = {row.key: row for row in rows}
        """Those with no result yet."""
        self._path, self._file = path, file
        self._id_start = f"{_ID_START}{_model_key(spec)}_"
        self._read_earlier()

    def add_reply(self, reply: Reply) -> None:
        response = {
            "status_code": reply.status,
            "request_id": f"req_{reply.key}",
            "body": msgspec.Raw(reply.body),
        }
        error = None if reply.status == 200 else msgspec.json.decode(reply.body)["error"]
        self._add(reply.key, response, error and (error["code"], error["message"]))

    def add_fault(self, row: Row) -> None:
        self._add(row.key, None, ("invalid_row", f"Line {row.line}: {row.fault}."))

    def _add(self, key: str, response: object, error: tuple[str, str] | None) -> None:
        result = {
            "id": self._id_start + key,
            "custom_id": self.open_rows.pop(key).custom_id,
            "response": response,
            "error": error and {"code": error[0], "message": error[1]},
        }
        line = memoryview(msgspec.json.encode(result) + b"\n")
        with writing_to(self._path):
            while line:
                line = line[os.write(self._file.fileno(), line) :]
        self.errors += error is not None

    def _read_earlier(self) -> None:
        """Changes the file only once all of it is known to be this job's."""
        self._file.seek(0)
        whole_bytes = 0
        for number, line in enumerate(self._file, start=1):
            if self._is_torn(line):
                self._file.truncate(whole_bytes)
                return
            whole_bytes += len(line)
            if (line := line.removeprefix(codecs.BOM_UTF8)).strip():  # An editor may have added one.
                self._count(number, line)

    def _is_torn(self, line: bytes) -> bool:
        start = b'{"id":"%b' % self._id_start.encode()
        # After a power cut, a file may end in zeros.
        return not line.endswith(b"\n") and start.startswith(line.rstrip(b"\0")[: len(start)])

    def _count(self, number: int, line: bytes) -> None:
        try:
            earlier = msgspec.json.decode(line, type=_Earlier)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            earlier = _Earlier("", None)
        if not earlier.id.startswith(_ID_START):
            problem = "is not a result of tailrace batch"
        elif not earlier.id.startswith(self._id_start):
            problem = "is from another model, or from other options that change its answers"
        elif self.open_rows.pop(earlier.id.removeprefix(self._id_start), None) is None:
            problem = "answers a row that the input does not have on that line, or one answered before"
        else:
            self.errors += earlier.error is not None
            if not line.endswith(b"\n"):  # An editor has saved it so.
                os.write(self._file.fileno(), b"\n")
            return
        raise ConfigError(
            f"{self._path} is left as it is, because its line {number} {problem}. "
            "Give another --output, or delete what you do not need."
        )


@contextmanager
def open_results(path: Path, input_path: Path, rows: Sequence[Row], spec: ModelSpec) -> Iterator[Results]:
    with writing_to(path):
        if path.exists() and path.samefile(input_path):
            raise ConfigError(f"--input and --output are the same file, {path}.")
        if path.exists() and not path.is_file():
            raise ConfigError(f"--output must be a plain file, for the job to resume from. {path} is not.")
        file = path.open("a+b")
    with file:
        with writing_to(path):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"Another job is writing {path}.") from None
            results = Results(path, file, rows, spec)
        yield results
        with writing_to(path):
            os.fsync(file.fileno())


def _model_key(spec: ModelSpec) -> str:
    """Defaults are left out, so that a release with more options can resume an older one's job."""
    defaults = LlmArgs(model="")
    values = {name: attrgetter(name)(spec.args) for name in _OPTIONS_THAT_CHANGE_ANSWERS}
    given = {name: value for name, value in values.items() if value != attrgetter(name)(defaults)}
    if os.path.exists(spec.args.model):
        given["model"] = os.fsencode(os.path.realpath(spec.args.model))
    if spec.name != spec.args.model:
        given["served_model_name"] = spec.name
    return hashlib.sha256(msgspec.json.encode(given, order="sorted")).hexdigest()[:12]
