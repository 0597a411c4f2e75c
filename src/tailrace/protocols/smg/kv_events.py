"""SubscribeKvEvents: the prefix cache's contents, for cache-aware routing."""

import itertools
import time
from collections.abc import Iterator

from smg_grpc_proto.generated import common_pb2 as proto

from tailrace.engine.messages import BlockChange
from tailrace.protocols.grpc import Context, TurnedOffError
from tailrace.protocols.smg.served import first_model, loaded_model
from tailrace.service import ModelManager, ModelService
from tailrace.service.kv_events import KvNews
from tailrace.types import checked_integer

# About a millisecond of the event loop.
_BLOCKS_PER_BATCH = 256
_OFF = (
    "KV events are off. They show every client's token ids, so the operator must turn them on with "
    "kv_cache_config.event_buffer_max_size, for a model that has a prefix cache."
)


def has_kv_events(service: ModelService) -> bool:
    cache = service.args.kv_cache_config
    return service.info.task == "generate" and cache.enable_block_reuse and cache.event_buffer_max_size > 0


async def send_kv_events(
    models: ModelManager, message: proto.SubscribeKvEventsRequest, context: Context
) -> None:
    """Every stream opens with a snapshot, numbered on from the subscriber's cursor.

    A replay could not be trusted: the cursor may come from an earlier life of this server.
    """
    if not has_kv_events(loaded_model(models)):
        # Only on UNIMPLEMENTED does the gateway stop asking, and route by the prompts that it has sent.
        raise TurnedOffError(_OFF)
    cursor = checked_integer("start_sequence_number", message.start_sequence_number, 0, 2**63)
    numbers, event_ids = itertools.count(cursor + 1), itertools.count(1)
    service = first_model(models)
    feed, max_backlog = service.kv_feed, service.args.kv_cache_config.event_buffer_max_size
    del service  # The stream must not keep an unloaded model's memory.
    with feed.subscribed(max_backlog) as subscription:
        while True:
            for batch in _batches(await feed.next(subscription), event_ids):
                batch.sequence_number = next(numbers)
                await context.write(batch)


def _batches(news: KvNews, event_ids: Iterator[int]) -> Iterator[proto.KvEventBatch]:
    changes = news.changes
    starts = range(0, max(len(changes), 1), _BLOCKS_PER_BATCH)
    for index, start in enumerate(starts):
        batch = proto.KvEventBatch(timestamp=time.time())
        if news.is_snapshot:
            batch.snapshot.CopyFrom(
                proto.KvSnapshotChunk(index=index, count=len(starts), blocks=len(changes))
            )
            if not index:
                batch.events.add().cleared.SetInParent()
        ids = itertools.repeat(0) if news.is_snapshot else event_ids
        _add_events(batch, changes[start : start + _BLOCKS_PER_BATCH], ids)
        yield batch


def _add_events(batch: proto.KvEventBatch, changes: list[BlockChange], event_ids: Iterator[int]) -> None:
    """A run of removals is one event, and so is a chain of blocks."""
    previous: BlockChange | None = None
    for change in changes:
        if isinstance(change, int):
            if not isinstance(previous, int):
                removed = batch.events.add(event_id=next(event_ids)).removed
            removed.block_hashes.append(change)
        else:
            if previous is None or isinstance(previous, int) or previous.hash != change.parent:
                stored = batch.events.add(event_id=next(event_ids)).stored
                if change.parent is not None:
                    stored.parent_block_hash = change.parent
            stored.blocks.add(block_hash=change.hash, token_ids=change.tokens, block_size=len(change.tokens))
        previous = change
