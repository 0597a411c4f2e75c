"""What a request's images may cost, and what they may not hold up."""

import subprocess
import sys
import threading
import weakref

import pytest

from tailrace import LLM, SamplingParams
from tailrace.backends.autodeploy.model import Model
from tailrace.errors import ContextLengthError, InvalidRequestError, OverloadedError
from tailrace.memory import budget
from tailrace.service.images import limits, reader
from tests.images.pictures import claiming, file_of, picture, user
from tests.support.server import save_talking_toy

SHORT = SamplingParams(max_tokens=4, ignore_eos=True)


def prompt(*images, placeholder="<image>"):
    return {"prompt": placeholder * len(images) + "What?", "multi_modal_data": {"image": list(images)}}


@pytest.fixture(scope="module")
def llm(toy):
    with LLM(toy("llava")) as llm:
        yield llm


def test_totals_are_checked_before_any_image_is_decoded(llm, monkeypatch):
    with pytest.raises(InvalidRequestError, match="is damaged"):
        llm.generate(prompt(claiming(4000, 4000)))
    with pytest.raises(InvalidRequestError, match="pixels in all"):
        llm.generate(prompt(*[claiming(8000, 8000)] * 17))
    with pytest.raises(ContextLengthError, match="2048 for its images"):
        llm.generate(prompt(*[claiming(4000, 4000)] * 32))
    padded = claiming(4000, 4000) + bytes(limits.MAX_FILE_BYTES - 2**16)
    with pytest.raises(InvalidRequestError, match="bytes in all"):
        llm.generate(prompt(*[padded] * 9))
    with pytest.raises(InvalidRequestError, match="over the limit of 33554432 bytes"):
        llm.generate(prompt(padded + bytes(2**16)))
    monkeypatch.setattr(limits, "MAX_TENSOR_BYTES", 2**20)
    with pytest.raises(InvalidRequestError, match="tensors"):
        llm.generate(prompt(*[claiming(4000, 4000)] * 16))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (prompt(picture(0), placeholder=""), "0 of the placeholder <image>, for 1 images"),
        (prompt(12), "a PIL image"),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, "the one key 'image'"),
        (prompt(picture(0)) | {"mm_processor_kwargs": {}}, "at most 'multi_modal_data'"),
        ({"prompt_token_ids": [1, 2], "multi_modal_data": {"image": picture(0)}}, "images take 64"),
    ],
)
def test_bad_prompts(llm, inputs, words):
    with pytest.raises(InvalidRequestError, match=words):
        llm.generate(inputs)


def test_the_smallest_and_thinnest_images_are_read(llm):
    for size in (1, 1), (3, 3), (1, 200), (600, 3):
        assert llm.generate(prompt(file_of(picture(0, *size))), SHORT).outputs[0].length == 4


@pytest.mark.slow
def test_an_engine_in_its_own_process_gives_the_same_answer(llm, toy):
    inputs = prompt(picture(8), picture(9))
    with LLM(toy("llava"), engine_process=True) as apart:
        assert (
            apart.generate(inputs, SHORT).outputs[0].token_ids
            == llm.generate(inputs, SHORT).outputs[0].token_ids
        )


def test_an_image_that_must_be_whole_must_fit_in_a_step(toy):
    with LLM(toy("gemma3"), max_num_tokens=35) as llm, pytest.raises(InvalidRequestError, match="takes 36"):
        llm.chat([user(picture(0))])


def test_a_template_that_drops_images_is_noticed(toy):
    with (
        LLM(toy("llava"), chat_template="{{ messages[0].role }}") as llm,
        pytest.raises(InvalidRequestError, match="shows only 0 of the 1"),
    ):
        llm.chat([user(picture(0))])


def test_text_goes_on_during_an_encode_while_more_images_wait_or_are_refused(toy, monkeypatch):
    entered, released, tensors = threading.Event(), threading.Event(), []
    encode = Model.encode_image

    def held(self, inputs):
        tensors.append(weakref.ref(inputs["pixel_values"]))
        entered.set()
        assert released.wait(60)
        return encode(self, inputs)

    monkeypatch.setattr(reader, "CACHE_BYTES", 0)
    with LLM(toy("llava")) as llm:
        alone = llm.generate("Hello", SHORT).outputs[0].token_ids
        monkeypatch.setattr(Model, "encode_image", held)
        idle = budget.used
        waiting = [llm.generate_async(prompt(picture(seed)), SHORT) for seed in (1, 2)]
        assert entered.wait(60)
        stream = llm.generate_async("Hello", SHORT, streaming=True)
        assert [token for each in stream for token in each.outputs[0].token_ids_diff] == alone
        assert budget.used - idle > 2 * tensors[0]().nbytes
        with budget.reserve() as rest, pytest.raises(OverloadedError, match="memory for requests"):
            rest.resize(budget.limit - budget.used, force=True)
            llm.generate(prompt(picture(3)), SHORT)
        assert not any(each.finished for each in waiting)
        released.set()
        assert [each.result(60).outputs[0].length for each in waiting] == [4, 4]
        assert llm.generate(prompt(picture(3)), SHORT).outputs[0].length == 4
        assert [tensor() for tensor in tensors[:2]] == [None, None]  # Although their outputs live on.


def test_a_text_model_refuses_images_without_importing_anything_for_them(tmp_path):
    script = """
import sys
from tailrace import LLM
with LLM(sys.argv[1]) as llm:
    try:
        llm.chat([{"role": "user", "content": [{"type": "image", "image": b""}]}])
    except ValueError as error:
        print(error)
print(sorted({"PIL", "torch", "transformers"} & sys.modules.keys()))
"""
    output = subprocess.check_output([sys.executable, "-c", script, save_talking_toy(tmp_path)], text=True)
    assert output.splitlines() == [
        "'messages[0].content[0]' is an image. This model does not read images.",
        "[]",
    ]
