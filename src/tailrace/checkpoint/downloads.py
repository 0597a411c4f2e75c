"""Which weights a load would have to download. Finding out downloads none."""

from tailrace.checkpoint.files import check_inside
from tailrace.checkpoint.gguf.file_names import parts_of
from tailrace.checkpoint.model_config import read_config
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import LocalFolder, Source, gguf_model
from tailrace.checkpoint.weights import entry_file


def missing_weights(source: Source, *, reads_pickles: bool = False) -> list[str]:
    """Also empty if the source has no weights that the load reads: it then fails with no download."""
    if isinstance(source, LocalFolder):
        return []
    if (gguf_file := gguf_model(source)) is not None:
        return source.missing(parts_of(gguf_file))
    names = source.file_names()
    entry = entry_file(source, read_config(source)) if "config.json" in names else None
    if entry is None:
        pickles = [name for name in names if name.startswith("pytorch_model") and name.endswith(".bin")]
        return source.missing(pickles) if reads_pickles else []
    if entry.endswith(".safetensors"):
        return source.missing([entry])
    source.fetch([entry])
    index = source.folder / entry
    shards = sorted(set(Settings.read(index).value("weight_map", dict[str, str]).values()))
    for shard in shards:
        check_inside(index, shard)
    return source.missing(shards)
