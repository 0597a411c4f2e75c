"""Images over SMG's protocol, directly and through the real gateway."""

import pytest

from tailrace.errors import InvalidRequestError
from tailrace.service.images.sources import ProcessedImage, place
from tests.images.clients import NAME, check_chat
from tests.images.pictures import asking, chat_part, file_of, picture, user
from tests.images.truth import Truth
from tests.smg.clients import Gateway, completes, failure, request, stub_of

IMAGES = [picture(40), picture(41, 80, 100)]
QUESTION = [user(*IMAGES, "What is it?")]


def asked(ids, images):
    return request(ids, ignore_eos=True, multimodal_input={"image_data": list(map(file_of, images))})


def test_expanded_placeholders(server, llava):
    (reply,) = completes(stub_of(server), asked(llava.ids(QUESTION), IMAGES))
    assert reply.output_token_ids == llava.answer(QUESTION, 8)[0]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_the_placeholders_are_counted(server, llava, count):
    message = asked(llava.ids(QUESTION), IMAGES[:1] * count)
    details = failure("INVALID_ARGUMENT", lambda: completes(stub_of(server), message))
    assert f"has 128 image placeholder tokens (id 260), but its {count} images take {64 * count}" in details


def test_each_image_has_its_own_count():
    small, large = ProcessedImage(b"a", "", [1], {}), ProcessedImage(b"b", "", [1, 2], {})
    assert [image.rows for image in place([9, 0, 9, 9], 9, [small, large], "ids")] == [[0], [2, 3]]
    with pytest.raises(InvalidRequestError, match="placeholders of image 0"):
        place([9, 0, 9, 9], 9, [large, small], "ids")


def test_through_the_gateway(server, toy):
    llava = Truth(toy("llava"), add_special_tokens=False)  # The gateway adds none to a chat.
    with Gateway([server], toy("llava")) as gateway:
        check_chat(gateway.client, NAME, asking(*map(chat_part, IMAGES)), llava, QUESTION)
