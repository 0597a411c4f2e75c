"""The scheduler on the pools that sizing really gives it."""

import random
from types import SimpleNamespace

import pytest

from tailrace.backends.sizing import choose_sizes
from tailrace.bench.options import StepShape
from tailrace.bench.profile import build_steps
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.ops.caches import FULL
from tests.engine.simulator import BLOCK, Simulator, spec_of
from tests.engine.test_scheduler import alone, request


def sizes_of(context, block_bytes, others, block_size=BLOCK, device="cpu", **options):
    return choose_sizes(
        LlmArgs.parse({"model": "simulated", **options}),
        SimpleNamespace(default_context=context, longest_context=context),
        device=device,
        block_size=block_size,
        block_bytes={FULL: block_bytes, **others},
        free_bytes=2**50,
    )


def simulator_of(sizes, in_flight=1, **options):
    return Simulator(
        blocks=sizes.block_count,
        step_tokens=sizes.max_num_tokens,
        groups=sizes.cache_groups[1:],
        in_flight=in_flight,
        **options,
    )


def run_random_traffic(seed):
    draws = random.Random(seed)
    pick = draws.choice
    context, block_bytes = pick([13, 40, 70]), pick([0, 1, 3, 10])
    others = {spec_of(pick([0, 0, 1, 4, 5, 6, 12])): pick([1, 3, 20]) for _ in range(pick([1, 1, 3]))}
    cache = {"max_bytes": draws.randint(1, pick([60, 600])), "max_tokens": pick([None, None, 4, 9, 50])}
    options = {
        "max_seq_len": pick([None, None, context]),
        "max_num_tokens": pick([None, 3, 9, 50]),
        "max_batch_size": pick([1, 2, 8]),
        "enable_chunked_prefill": pick([True, True, False]),
        "kv_cache_config": cache | {"max_reuse_bytes": pick([0, 10, 300])},
        "scheduler_config": {"capacity_scheduler_policy": pick(["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"])},
    }
    try:
        sizes = sizes_of(context, block_bytes, others, **options)
    except ConfigError:
        return
    assert sizes.pool_bytes <= cache["max_bytes"]
    simulator, requests = simulator_of(sizes, pick([1, 2]), **options), []
    for id in range(8):
        length = pick([sizes.max_seq_len, draws.randint(1, sizes.max_seq_len)])
        prompt = [5] * draws.randrange(length) + [pick([0, 1])]
        requests.append(request(id, prompt, length - len(prompt)))
        simulator.scheduler.add(requests[-1])
        for _ in range(pick([0, 0, 3])):
            if simulator.scheduler.has_work:
                simulator.step()
    simulator.run()
    for each in requests:
        assert [token for update in simulator.updates[each.id] for token in update.tokens] == alone(each)[0]
    policy = options["scheduler_config"]["capacity_scheduler_policy"]
    assert policy == "MAX_UTILIZATION" or not simulator.scheduler.stats().preemptions


def test_whatever_fits_the_context_runs():
    for seed in range(300):
        run_random_traffic(seed)


@pytest.mark.parametrize(
    ("context", "block_bytes", "others", "budget"),
    [
        pytest.param(131072, 786432, {spec_of(128): 786432}, 2 * 10**9, id="gpt-oss-20b"),
        pytest.param(262144, 811008, {spec_of(0): 118 * 10**6}, 6 * 10**9, id="qwen4-exp"),
    ],
)
def test_a_context_that_nobody_asked_for_leaves_room_for_a_batch(context, block_bytes, others, budget):
    options = {"block_size": 32, "kv_cache_config": {"max_bytes": budget}}
    sizes = sizes_of(context, block_bytes, others, **options)
    _, group = sizes.cache_groups
    assert group.block_count >= 8 * (group.spec.blocks_while_decoding(32) + 1)
    asked = (budget - 6 * group.block_bytes) // block_bytes * 32
    assert sizes.max_seq_len > 0.4 * asked
    assert sizes_of(context, block_bytes, others, max_seq_len=asked, **options).max_seq_len == asked


@pytest.mark.parametrize("policy", ["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"])
def test_choices_that_share_a_window_run_together(policy):
    options = {
        "kv_cache_config": {"max_tokens": 160, "max_reuse_bytes": 100},
        "scheduler_config": {"capacity_scheduler_policy": policy},
    }
    simulator = simulator_of(sizes_of(400, 0, {spec_of(200): 1}, **options), **options)
    for id in range(4):
        simulator.scheduler.add(request(id, [1] * 101, 8))
    simulator.run()
    assert len(simulator.steps) == 8
    assert simulator.scheduler.stats().bytes_filled == 108 // BLOCK


@pytest.mark.parametrize("window", [0, 5, 6])
def test_a_profile_gives_each_sequence_its_own_window_and_state_blocks(window):
    sizes = sizes_of(100, 1, {spec_of(window): 1})
    info = SimpleNamespace(**sizes._asdict(), block_size=BLOCK, vocab_size=7)
    steps = build_steps(StepShape(batch=3, context=39, new_tokens=2), info)
    used = [
        block
        for group, _, _, table in steps[0].new_blocks
        if group
        for block in table[(40 - (window or 2)) // BLOCK :]
    ]
    assert len(set(used)) == len(used) == 3 * (3 if window else 2)
