"""Gemma 4's two ways with an image: bidirectional attention, or the padding token's per-layer embeddings."""

import json
from unittest import mock

import pytest
import torch
import transformers

from tailrace import LLM
from tailrace.backends.multimodal import LazyVisionTower
from tailrace.checkpoint import Checkpoint
from tests.images.pictures import picture, user
from tests.images.test_families import GREEDY, LONG, check
from tests.images.toys import _TEMPLATE, _tokenizer
from tests.images.truth import Truth
from tests.models.test_gemma4 import FORMS, save_published
from tests.support.toy import randomize

SPECIAL = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
SPECIAL |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}


def save_with_processor(folder, form):
    """Returns transformers' own processor, put together without our loader and with no video part."""
    _, text, towers = FORMS[form]
    tokenizer = _tokenizer(SPECIAL)
    tokenizer.pad_token = tokenizer.eos_token
    sizes = dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], len(tokenizer) + 1)
    config = transformers.Gemma4Config(
        text_config=text | sizes | {"pad_token_id": 5},
        **towers
        | {"vision_config": towers["vision_config"] | {"patch_size": 4, "position_embedding_size": 256}},
        image_token_id=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    parts = {
        "image_processor": transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
        "feature_extractor": transformers.Gemma4AudioFeatureExtractor(),
    }
    for part in randomize(transformers.Gemma4ForConditionalGeneration(config)), tokenizer:
        part.save_pretrained(folder)
    settings = {"processor_class": "Gemma4Processor"} | {
        name: json.loads(part.to_json_string()) for name, part in parts.items()
    }
    (folder / "processor_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(template := _TEMPLATE.replace("IMAGE", "<|image|>"))
    with mock.patch.object(transformers.Gemma4Processor, "check_argument_for_proper_class"):
        return transformers.Gemma4Processor(
            **parts, tokenizer=tokenizer, video_processor={}, chat_template=template
        )


@pytest.mark.parametrize("form", ["E2B", "26B-A4B"])
def test_images_in_a_mixed_batch_and_from_the_prefix_cache(tmp_path, form):
    """An image has about 70 tokens, so it is longer than the window and is in no one block."""
    with mock.patch("tests.images.truth.load_processor", return_value=save_with_processor(tmp_path, form)):
        truth = Truth(tmp_path)
    chats = [
        [user(LONG, picture(1, 320, 240), "What is it?")],
        [user(LONG)],
        [user(picture(2, 90, 300), picture(3), "Compare.")],
    ]
    with LLM(tmp_path, modeling_v2="require", max_num_tokens=100, max_batch_size=8) as llm:
        for output, messages in zip(llm.chat(chats, GREEDY), chats, strict=True):
            check(output, truth, messages)
        again = llm.chat(chats[0], GREEDY)
    assert again.cached_tokens
    check(again, truth, chats[0])


def test_the_unified_models_embedder_loads_under_its_published_names(tmp_path):
    """Its image processor exists only for torchvision, so the patches are made up here."""
    checkpoint = Checkpoint.open(str(save_published(tmp_path, "12B")))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    width = 3 * model.config.vision_config.model_patch_size**2
    inputs = {
        "pixel_values": torch.rand(1, 3, width),
        "image_position_ids": torch.tensor([[[0, 0], [1, 0], [-1, -1]]]),
    }
    with torch.inference_mode():
        (expected,) = model.model.get_image_features(**inputs).pooler_output
    features = LazyVisionTower(checkpoint).encode({name: each.numpy() for name, each in inputs.items()})
    assert features.shape == (2, 72)
    assert features == pytest.approx(expected.numpy(), abs=1e-5)
