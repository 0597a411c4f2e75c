"""Each family at toy size, against transformers."""

import pytest

from tailrace import LLM, SamplingParams
from tailrace.checkpoint.processor import Processor
from tests.cuda import interpreter
from tests.images.pictures import file_of, picture, user
from tests.images.toys import FAMILIES, ON_AUTODEPLOY
from tests.images.truth import TOLERANCE

COUNT = 6
GREEDY = SamplingParams(max_tokens=COUNT, logprobs=1, ignore_eos=True)
LONG = "Tell me, at some length and with care, all that you can see here."


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, toy):
    return toy(request.param)


@pytest.fixture(scope="module")
def llm(folder):
    """Steps so small that every prompt is cut, and within an image where the model allows it."""
    with LLM(folder, dtype="float32", max_num_tokens=40, max_batch_size=8) as llm:
        assert (llm._service.args.backend == "autodeploy") == folder.name.startswith(ON_AUTODEPLOY)
        yield llm


@pytest.fixture
def truth(folder, truth_of):
    return truth_of(folder)


def check(output, truth, messages):
    assert output.prompt_token_ids == truth.ids(messages)
    tokens, logprobs = truth.answer(messages, COUNT)
    (choice,) = output.outputs
    assert choice.token_ids == tokens
    ours = [entries[token].logprob for token, entries in zip(tokens, choice.logprobs, strict=True)]
    assert ours == pytest.approx(logprobs, abs=TOLERANCE)


def test_a_mixed_batch_in_chunks(llm, truth):
    reply = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
    chats = [
        [user(picture(1, 320, 240), "What is it?")],
        [user(LONG)],
        [user("Compare\n", picture(2, 90, 300), picture(3), " and ", picture(2, 90, 300), "\nplease.")],
        [user(picture(4), LONG), reply, user("And this?", picture(5, 64, 64))],
    ]
    for output, messages in zip(llm.chat(chats, GREEDY), chats, strict=True):
        check(output, truth, messages)


def test_only_the_same_image_hits_the_prefix_cache(llm, truth):
    outputs = []
    for seed in 10, 10, 11:
        messages = [user(picture(seed), LONG)]
        outputs.append(llm.chat(messages, GREEDY, cache_salt="fresh"))
        check(outputs[-1], truth, messages)
    first, again, other = outputs
    assert other.prompt_token_ids == first.prompt_token_ids
    assert (first.cached_tokens, other.cached_tokens) == (0, 0)
    assert again.cached_tokens == (len(first.prompt_token_ids) - 1) // 32 * 32


def test_generate_takes_text_or_expanded_ids_with_images_or_files(llm, truth):
    images = [picture(20), picture(21, 100, 180)]
    messages = [user(*images, "Which?")]
    text = truth.processor.apply_chat_template(messages, add_generation_prompt=True).removeprefix("<s>")
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": images}},
        {"prompt_token_ids": truth.ids(messages), "multi_modal_data": {"image": list(map(file_of, images))}},
    ]
    for output in llm.generate(prompts, GREEDY):
        check(output, truth, messages)


def test_the_size_alone_tells_how_many_tokens_an_image_takes(folder):
    processor = Processor(folder, trusts_code=False)
    for size in (1, 1), (640, 480), (30, 900):
        _, ids, _ = processor.expand(picture(0, *size))
        assert processor.expected_tokens(*size) == max(map(ids.count, set(ids)))


def test_plain_text_reaches_a_template_that_wants_parts(llm, truth):
    check(llm.chat([{"role": "user", "content": LONG}], GREEDY), truth, [user(LONG)])


def test_a_reply_can_be_continued_after_an_image(llm, truth):
    messages = [user(picture(30), "What?"), {"role": "assistant", "content": [{"type": "text", "text": "A"}]}]
    expected = truth.processor.apply_chat_template(
        messages, continue_final_message=True, tokenize=True, return_dict=True
    )
    output = llm.chat(messages, GREEDY, continue_final_message=True)
    assert output.prompt_token_ids == list(expected["input_ids"][0])


@pytest.mark.slow
def test_the_native_target_takes_images_on_the_gpu(toy, truth_of):
    interpreter.install()
    folder, options = toy("qwen4_exp"), {"max_num_tokens": 16, "max_batch_size": 2, "engine_process": False}
    with LLM(
        folder, device="cuda", modeling_v2="require", kv_cache_config={"max_tokens": 256}, **options
    ) as llm:
        for messages in [user(picture(1, 64, 96))], [user("?")]:  # The second finds the first's rows cleared.
            check(llm.chat(messages, GREEDY), truth_of(folder), messages)
