"""The files that transformers reads, as editors on Windows save them."""

import shutil

import pytest

from tailrace import LLM, CheckpointError, SamplingParams
from tailrace.checkpoint.processor import Processor
from tailrace.text.converted import load_through_transformers
from tests.support.speculation import outputs
from tests.support.toy import save_toy
from tests.text.toy_tokenizers import byte_level_document, vocab_and_merges, write_tokenizer

ENCODINGS = "utf-8-sig", "utf-16"


def save_again(path, encoding):
    path.write_text(path.read_text(), encoding, newline="\r\n")


def refusal_of(name):
    return pytest.raises(CheckpointError, match=f"/{name} .* UTF-8 without a byte order mark")


@pytest.fixture
def folder(toy, tmp_path):
    return shutil.copytree(toy("llava"), tmp_path / "copy")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le"])
def test_a_templates_encoding_stays_out_of_the_prompt(folder, encoding):
    def prompt():
        return load_through_transformers(folder, None, False).render_chat([{"role": "user", "content": "a"}])

    expected = prompt()
    save_again(folder / "chat_template.jinja", encoding)
    assert prompt() == expected


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizers_file_is_named(folder, name, encoding):
    save_again(folder / name, encoding)
    with refusal_of(name):
        load_through_transformers(folder, None, False)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer_config.json", b'{"a": 1,\n}', "is not valid JSON"),
        ("chat_template.jinja", "\n{{ 'é' }}".encode("cp1252"), "is not valid UTF-8 text at line 2"),
        ("tokenizer.json", b"", "is empty"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"/{name} {cause}"):
        load_through_transformers(folder, None, False)


def test_merges_are_read_whole_or_refused(tmp_path):
    def ids(merges):
        (tmp_path / "merges.txt").write_bytes(merges.encode())
        return load_through_transformers(tmp_path, None, False).encode("the water turns the wheel")

    files = vocab_and_merges() | {"tokenizer.json": None}
    write_tokenizer(tmp_path, byte_level_document(), files=files, tokenizer_class="GPT2Tokenizer")
    merges = files["merges.txt"]
    assert ids(merges.replace("\n", "\r\n")) == ids(merges)
    with pytest.raises(CheckpointError, match=r"merges\.txt is empty"):
        ids("")
    with pytest.raises(CheckpointError, match=r"merges\.txt .* not CR"):
        ids(merges.replace("\n", "\r"))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_a_processors_file_is_named(folder, name, encoding):
    save_again(folder / name, encoding)
    with refusal_of(name):
        Processor(folder, trusts_code=False)


def test_a_models_file_is_named(tmp_path):
    save_again(save_toy(tmp_path) / "config.json", "utf-8-sig")
    with refusal_of("config.json"):
        LLM(tmp_path, backend="autodeploy", skip_tokenizer_init=True)


def test_an_index_may_have_a_byte_order_mark_since_transformers_does_not_read_it(tmp_path):
    def answer():
        with LLM(tmp_path, backend="autodeploy", skip_tokenizer_init=True) as llm:
            return outputs(llm, [[5, 6, 7]], SamplingParams(max_tokens=2, logprobs=1))

    save_toy(tmp_path, shard_size="50KB")
    expected = answer()
    save_again(tmp_path / "model.safetensors.index.json", "utf-8-sig")
    assert answer() == expected
