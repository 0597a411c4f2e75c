"""SubscribeKvEvents, as a router sees it."""

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import trtllm_service_pb2 as proto

from tailrace.engine.messages import CachedBlock
from tailrace.errors import OverloadedError
from tailrace.service import kv_events as kv_feed
from tests.smg.clients import KV_EVENTS, completes, failure, request, stub_of
from tests.support.server import ROOT, Server

BLOCK = 32


class Router:
    """Knows each block as the whole prefix that it ends."""

    def __init__(self, stub, cursor=0):
        self.stream = stub.SubscribeKvEvents(
            common.SubscribeKvEventsRequest(start_sequence_number=cursor), timeout=60
        )
        self.cursor, self.blocks = cursor, None

    def read(self):
        batch = next(self.stream)
        self.cursor += 1
        assert batch.sequence_number == self.cursor
        for event in batch.events:
            if event.HasField("cleared"):
                self.blocks = {}
            for hash in event.removed.block_hashes:
                del self.blocks[hash]
            stored = event.stored
            prefix = self.blocks[stored.parent_block_hash] if stored.HasField("parent_block_hash") else ()
            for block in stored.blocks:
                assert block.block_size == len(block.token_ids) == BLOCK
                prefix = self.blocks[block.block_hash] = (*prefix, *block.token_ids)
        return batch

    @property
    def prefixes(self):
        return set(self.blocks.values())


def prefixes_of(*prompts):
    return {tuple(prompt[:end]) for prompt in prompts for end in range(BLOCK, len(prompt) + 1, BLOCK)}


def test_by_default_no_caller_sees_anothers_tokens():
    with Server(ROOT / "tests/gguf/files/llama3.gguf", "--grpc") as server:
        stub = stub_of(server)
        completes(stub, request(list(range(10, 10 + 2 * BLOCK)), max_tokens=1))
        assert "event_buffer_max_size" in failure("UNIMPLEMENTED", Router(stub).read)
        assert "kv_events" not in stub.GetModelInfo(proto.GetModelInfoRequest()).supported_features


@pytest.mark.parametrize("is_apart", ["false", "true"])
def test_a_router_follows_the_cache_from_any_moment(is_apart):
    flags = "--set", f"engine_process={is_apart}", "--set", f"kv_cache_config.max_tokens={6 * BLOCK}"
    with Server(ROOT / "tests/gguf/files/llama3.gguf", "--grpc", KV_EVENTS, *flags) as server:
        stub = stub_of(server)

        def run(prompt, **fields):
            return completes(stub, request(prompt, max_tokens=1, **fields))[0].cached_tokens

        first, second, third = ([start, *range(10, 10 + 2 * BLOCK)] for start in (5, 6, 7))
        run(first)
        run(second, cache_salt_id=1)
        router = Router(stub)
        assert router.read().snapshot == common.KvSnapshotChunk(index=0, count=1, blocks=2)
        assert router.prefixes == prefixes_of(first)

        run(second)
        run(third)
        while not prefixes_of(third) <= router.prefixes:
            assert not router.read().HasField("snapshot")
        assert router.prefixes == prefixes_of(second, third)

        resumed = Router(stub, cursor=1000)
        resumed.read()
        assert resumed.blocks == router.blocks
        assert [run(second), run(first)] == [2 * BLOCK, 0]


def test_a_subscriber_that_falls_behind_gets_a_snapshot_in_place_of_its_backlog():
    feed = kv_feed.KvEventPublisher(watch=lambda: feed.apply([]))
    with feed.subscribed(100) as slow, feed.subscribed(100) as quick:
        assert feed.take(slow) == feed.take(quick) == ([], True)
        feed.apply([kept := CachedBlock(-1, None, [1])])
        assert feed.take(quick) == ([kept], False)
        for hash in range(100):
            feed.apply(changes := [CachedBlock(hash, -1, [2]), hash])
            assert feed.take(quick) == (changes, False)
            assert len(slow.backlog or ()) <= 100
        assert feed.take(slow) == ([kept], True)
        assert feed.take(slow) is None


def test_subscribers_are_limited_and_the_engine_is_asked_once(monkeypatch):
    monkeypatch.setattr(kv_feed, "MAX_SUBSCRIBERS", 1)
    asked = []
    feed = kv_feed.KvEventPublisher(watch=lambda: asked.append(True))
    assert not asked
    for _ in range(2):
        with feed.subscribed(1), pytest.raises(OverloadedError, match="1 subscribers"), feed.subscribed(1):
            pass
    assert asked == [True]
