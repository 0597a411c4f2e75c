"""Models whose attention is bidirectional within an image read each image in one chunk."""

import pytest
from msgspec.structs import replace

from tailrace.backends.interface import Image, NewSequence, Sampling, Step
from tailrace.backends.slots import ImageEnds, lay_out
from tests.engine.simulator import Simulator, cache_groups
from tests.engine.test_scheduler import alone, request


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("spare", [2, 3, 5])
def test_a_small_window_pool_neither_cuts_an_image_nor_stalls(spare, in_flight):
    simulator = Simulator(
        step_tokens=12, groups=cache_groups(9, spare), keeps_images_whole=True, in_flight=in_flight
    )
    requests = []
    for index, first in enumerate([21, 6, 3, 10, 7]):
        image = Image(bytes([index]), list(range(first, first + 12)), {})
        requests.append(replace(request(index, [index] * (first + 14), max_tokens=3), images=(image,)))
        simulator.scheduler.add(requests[-1])
    simulator.run()

    for each in requests:
        assert [token for update in simulator.updates[each.id] for token in update.tokens] == alone(each)[0]
    images = {}
    for step in simulator.steps:
        images |= {each.slot: each.images[0].rows for each in step.new_sequences}
        for slot, start, count in zip(step.slots, step.starts, step.counts, strict=True):
            assert start + count not in images[slot][1:]


def test_each_crop_has_its_own_end_and_a_slot_forgets_its_images():
    def ends_after(images, start, count):
        admitted = [NewSequence(1, [0] * 9, 9, Sampling(), images=images)] if images is not None else []
        step = Step(new_sequences=admitted, slots=[0, 1], starts=[2, start], counts=[1, count], sampled=[0])
        return ends.of(step, lay_out(step)).tolist()

    ends = ImageEnds()
    assert ends_after([Image(b"a", [1, 2, 4, 5], {})], 0, 4) == [0, 0, 3, 3, 0]
    assert ends_after(None, 4, 5) == [0, 6, 6, 0, 0, 0]
    assert ends_after([], 0, 3) == [0] * 4
