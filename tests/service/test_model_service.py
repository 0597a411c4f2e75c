"""What passes between the engine's thread and its readers."""

import asyncio

import pytest

from tailrace.config import LlmArgs
from tailrace.errors import EngineError
from tailrace.service import Generation, ModelService, Reader, loading, model_service
from tailrace.text import Detokenizer
from tailrace.types import SamplingParams
from tests.support.puppet import Strings
from tests.support.server import save_talking_toy, wait_until


@pytest.fixture(scope="module")
def strings(tmp_path_factory):
    return Strings(tmp_path_factory.mktemp("strings"))


@pytest.fixture(scope="module")
def service(tmp_path_factory, strings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_backend", strings.load_backend)
        service = ModelService(LlmArgs(model=str(save_talking_toy(tmp_path_factory.mktemp("toy")))))
    yield service
    service.shutdown()


def prepare(service, streaming=False, **fields):
    request = service.admission.admit(service.prompts.from_ids([5, 6]), SamplingParams(**fields))
    return Generation([request], service.tokenizer, streaming=streaming)


def read_whole(generation):
    reader = Reader(generation)
    assert reader.wait(timeout=60)
    return reader.read()


def test_a_stop_string_costs_no_further_step(service, strings):
    steps = service.metrics.engine.steps
    generation = prepare(service, stop="o th")
    with strings.pulled("script", service.tokenizer.encode("one two three four")):
        service.submit([generation])
        (delta,) = read_whole(generation)
    wait_until(lambda: service.metrics.engine.running == 0)
    assert (delta.text, len(delta.token_ids)) == ("one tw", 3)
    assert service.metrics.engine.steps == steps + 3


@pytest.mark.parametrize(("streaming", "most_wakes"), [(True, 10), (False, 1)])
def test_the_event_loop_is_woken_at_most_once_a_step(service, strings, streaming, most_wakes):
    wakes = []

    class CountingLoop(asyncio.SelectorEventLoop):
        def call_soon_threadsafe(self, *arguments, **keywords):
            wakes.append(arguments)
            return super().call_soon_threadsafe(*arguments, **keywords)

    async def count_tokens(generation):
        reader = Reader(generation)
        while not reader.done:
            await reader.wait_async()
            reader.read()
        return reader.tokens_read

    async def main():
        generations = [prepare(service, streaming, max_tokens=10) for _ in range(20)]
        tasks = [asyncio.create_task(count_tokens(generation)) for generation in generations]
        await asyncio.sleep(0)
        service.submit(generations)
        return await asyncio.gather(*tasks)

    with strings.pulled("slow"), asyncio.Runner(loop_factory=CountingLoop) as runner:
        assert runner.run(main()) == [10] * 20
        assert 1 <= len(wakes) <= most_wakes


def test_a_fault_in_one_requests_text_spares_the_others(service, monkeypatch):
    def push(self, token):
        raise KeyError(token)

    monkeypatch.setattr(Detokenizer, "push", push)
    with_text, without = prepare(service, n=2), prepare(service, detokenize=False)
    service.submit([with_text, without])
    with pytest.raises(EngineError):
        read_whole(with_text)
    assert len(read_whole(without)[0].token_ids) == 32
    assert service.open_sequences == 0


def test_a_failure_after_loading_closes_the_backend(service, monkeypatch):
    model, closed = loading.load_model(service.args), []
    monkeypatch.setattr(model_service, "load_model", lambda args: model)
    monkeypatch.setattr(loading.LoadedModel, "image_reader", lambda self: 1 / 0)
    monkeypatch.setattr(model.backend, "close", lambda: closed.append(True))
    with pytest.raises(ZeroDivisionError):
        ModelService(service.args)
    assert closed == [True]
