"""GetTokenizer: the tokenizer as it runs here, as a zip of Hugging Face's files."""

import hashlib
import io
import json
import threading
import weakref
import zipfile
from functools import partial

from smg_grpc_proto.generated import common_pb2 as proto

from tailrace.errors import InvalidRequestError
from tailrace.protocols.grpc import Context
from tailrace.protocols.offload import big_work, run_on
from tailrace.protocols.smg.served import first_model
from tailrace.service import ModelManager, ModelService
from tailrace.text import Tokenizer

_CHUNK_BYTES = 2**18

_bundles: weakref.WeakKeyDictionary[ModelService, tuple[bytes, str]] = weakref.WeakKeyDictionary()
_bundling = threading.Lock()


async def send_tokenizer(models: ModelManager, message: object, context: Context) -> None:
    data, sha256 = await run_on(big_work, partial(_bundle, first_model(models)))
    for start in range(0, len(data), _CHUNK_BYTES):
        end = start + _CHUNK_BYTES
        await context.write(proto.GetTokenizerChunk(data=data[start:end], sha256=sha256 * (end >= len(data))))


def _bundle(service: ModelService) -> tuple[bytes, str]:
    if service.tokenizer is None:
        raise InvalidRequestError("There is no tokenizer to send: skip_tokenizer_init is set.")
    with _bundling:
        if service not in _bundles:
            with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
                for name, text in _files(service, service.tokenizer).items():
                    # With no date, so that workers of one model give one fingerprint.
                    archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
            _bundles[service] = data.getvalue(), hashlib.sha256(data.getvalue()).hexdigest()
        return _bundles[service]


def _files(service: ModelService, tokenizer: Tokenizer) -> dict[str, str]:
    """Not the checkpoint's own: a GGUF model has none, and options can replace them."""
    return {
        **tokenizer.files(),
        "generation_config.json": json.dumps({"eos_token_id": service.eos_token_ids}),
        # Without it the gateway would ask the model hub for one.
        "config.json": json.dumps(dict(service.config)),
    }
