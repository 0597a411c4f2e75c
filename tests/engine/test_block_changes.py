"""Replaying the engine's block changes gives what the pool holds."""

import random

import pytest

from tailrace.engine import SequenceRequest
from tailrace.engine.block_pool import hash_of, next_key, root_key
from tailrace.engine.messages import CachedBlock
from tailrace.service.kv_events import KvIndex
from tests.engine.simulator import Simulator

SALTED_TOKEN = 99


def replay(blocks, changes):
    for change in changes:
        if isinstance(change, int):
            del blocks[change]
        else:
            assert change.hash not in blocks
            blocks[change.hash] = change


def keys_of(blocks):
    """Worked out from the tokens alone. Parents must come first."""
    keys = {None: root_key(None)}
    for block in blocks.values():
        keys[block.hash] = next_key(keys[block.parent], block.tokens)
        assert hash_of(keys[block.hash]) == block.hash
    return keys


@pytest.mark.parametrize("seed", range(40))
def test_replaying_the_changes_gives_the_cached_blocks(seed):
    rng = random.Random(seed)
    policy = rng.choice(["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"])
    simulator = Simulator(
        blocks=rng.randint(12, 30),
        step_tokens=16,
        in_flight=rng.randint(1, 2),
        scheduler_config={"capacity_scheduler_policy": policy},
    )
    scheduler, pool = simulator.scheduler, simulator.scheduler.cache.full.pool
    stems = [rng.choices(range(7), k=20) for _ in range(3)]
    index, cached, announced, salted = KvIndex(), {}, {}, set()
    watched_from, removals = rng.randrange(50), 0
    for turn in range(300):
        if rng.random() < 0.2:
            salt = rng.choice([None, None, None, "tenant"])
            prompt = [SALTED_TOKEN] * bool(salt) + rng.choice(stems)[: rng.randint(1, 20)]
            scheduler.add(
                SequenceRequest(id=turn, prompt=prompt, max_tokens=rng.randint(1, 20), cache_salt=salt)
            )
        if rng.random() < 0.2:
            scheduler.abort(turn - rng.randrange(10))
        if turn == watched_from:
            scheduler.cache.full.pool.watch()
        sequences = [*scheduler.running.values(), *scheduler._waiting.values()]
        if scheduler.has_work:
            simulator.step()
        salted.update(key for each in sequences if each.request.cache_salt for key in each._keys)
        changes = scheduler.cache.full.pool.take_changes()
        if turn < watched_from:
            assert changes is None
            continue

        removals += sum(isinstance(change, int) for change in changes)
        replay(cached, changes)
        assert cached.keys() == set(map(hash_of, pool._block_by_key.keys() - salted))
        assert not any(SALTED_TOKEN in block.tokens for block in cached.values())

        replay(announced, index.apply(changes))
        assert list(announced.items()) == list(index.reachable.items())
        keys = keys_of(announced)
        assert announced.keys() == {hash for hash, block in cached.items() if block.parent in keys}
    assert removals


def test_blocks_after_a_gap_are_withdrawn_until_it_is_filled():
    first, second, third = CachedBlock(1, None, [1]), CachedBlock(2, 1, [2]), CachedBlock(3, 2, [3])
    index = KvIndex()
    assert index.apply([first, second, third]) == [first, second, third]
    assert index.apply([1]) == [3, 2, 1]
    assert index.apply([3]) == []
    assert index.apply([first]) == [first, second]
