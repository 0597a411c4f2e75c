"""SmolVLM's real weights, through the real clients."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from tailrace.checkpoint.processor import Processor
from tests.images.clients import anthropic_client, check_chat
from tests.images.pictures import anthropic_block, asking, chat_part, file_of, picture, responses_part, user
from tests.images.truth import Truth
from tests.smg.clients import completes, request, stub_of
from tests.support.server import Server

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COUNT = 8

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A wide image is two tiles and an overview, where the default would make nine."""
    files = ["*.json", "*.txt", "model.safetensors"]
    cached = Path(snapshot_download(SMOLVLM, allow_patterns=files, ignore_patterns=["*/*"]))
    folder, edited = tmp_path_factory.mktemp("smolvlm"), "preprocessor_config.json"
    for path in cached.iterdir():
        if path.name != edited:
            (folder / path.name).symlink_to(path)
    settings = json.loads((cached / edited).read_text()) | {"size": {"longest_edge": 1024}}
    (folder / edited).write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--dtype", "float32", "--served_model_name", "smol", "--grpc_port", 0) as server:
        yield server


@pytest.fixture(scope="module")
def truth(folder):
    return Truth(folder)


def test_every_protocol_gives_the_answer_of_transformers(server, truth):
    image = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(image).ellipse((120, 20, 280, 180), "red")
    words = "What colour is the circle in this image? Answer in a whole sentence."
    expected, part = [user(image, words)], {"type": "text", "text": words}
    ids = truth.ids(expected)
    messages = [{"role": "user", "content": [chat_part(image), part]}]
    text = check_chat(server.client(), "smol", messages, truth, expected, COUNT)
    assert "red" in text.lower()

    (direct,) = completes(
        stub_of(server), request(ids, max_tokens=COUNT, multimodal_input={"image_data": [file_of(image)]})
    )
    ended = truth.processor.decode(list(direct.output_token_ids), skip_special_tokens=True)
    assert ended
    assert text.startswith(ended)
    items = [{"role": "user", "content": [responses_part(image), part | {"type": "input_text"}]}]
    response = server.client(strict=False).responses.create(
        model="smol", input=items, temperature=0, max_output_tokens=COUNT
    )
    assert (response.output_text, response.usage.input_tokens) == (ended, len(ids))
    assert response.usage.input_tokens_details.cached_tokens == (len(ids) - 1) // 32 * 32
    reply = anthropic_client(server).messages.create(
        model="smol",
        messages=[{"role": "user", "content": [anthropic_block(image), part]}],
        max_tokens=COUNT,
        extra_body={"temperature": 0},
    )
    assert reply.content[0].text == ended


def test_the_ids_of_several_images_of_any_shape(server, truth):
    images = [picture(0, 300, 300), picture(1, 100, 700), picture(2, 1500, 20)]
    body = json.dumps({"messages": asking({"type": "text", "text": "See\n"}, *map(chat_part, images))})
    tokens = server.request("POST", "/tokenize", body).json()["tokens"]
    assert tokens == truth.ids([user("See\n", *images, "What is it?")])


def test_the_forecast_of_tokens_is_between_the_placeholders_and_the_whole_expansion(folder):
    processor = Processor(folder, trusts_code=False)
    for size in (1, 1), (640, 480), (30, 900):
        text, ids, _ = processor.expand(picture(0, *size))
        assert text.count(processor.placeholder) <= processor.expected_tokens(*size) <= len(ids)
