import json
import math
from typing import Annotated

import pytest
from msgspec import Meta
from transformers import GenerationConfig

from tailrace.checkpoint import Checkpoint, GenerationDefaults, ModelConfig, read_json, resolve_tokenizer
from tailrace.errors import CheckpointError


@pytest.fixture
def defaults(tmp_path):
    def defaults(generation, **config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return Checkpoint.open(str(tmp_path)).generation

    return defaults


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    value = {"name": "щука 🦀\r\n", "limit": math.inf, "big": 10**30}
    (tmp_path / "a.json").write_text(
        json.dumps(value, indent=1, ensure_ascii=False), encoding, newline=newline
    )
    assert read_json(tmp_path / "a.json") == value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b'{\n"a": 1,\n}', r"not valid JSON.*line \d"),
        (b"[]", "JSON object, not a list"),
        (b'{\n"a": "\xe9"}', "not valid UTF-8 text at line 2"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_bad_json_names_the_file_and_the_cause(tmp_path, data, message):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"a\.json.*{message}"):
        read_json(tmp_path / "a.json")


def test_config_values_are_typed():
    config = ModelConfig({"architectures": ["A", "B"], "theta": 10000, "window": None})
    assert (config.architecture, config["theta"], len(config)) == ("A", 10000, 3)
    assert repr(config.value("theta", float)) == "10000.0"
    assert config.value("window", int | None, 4096) is None
    assert config.value("absent", int, 7) == 7


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, " lacks the key 'size'"),
        *(({"size": bad}, ": 'size' cannot be") for bad in ("8", 8.5, True, None, 0)),
    ],
)
def test_a_bad_config_value_names_the_key(values, message):
    with pytest.raises(CheckpointError, match=rf"config\.json{message}"):
        ModelConfig(values).value("size", Annotated[int, Meta(ge=1)])


@pytest.mark.parametrize(
    "values", [{}, {"architectures": None}, {"architectures": []}, {"architectures": "A"}]
)
def test_the_architecture_is_never_guessed(values):
    with pytest.raises(CheckpointError, match="'architectures'"):
        _ = ModelConfig(values | {"model_type": "llama"}).architecture


def test_the_real_model_opens(smol):
    checkpoint = Checkpoint.open(str(smol))
    assert (checkpoint.folder, checkpoint.config.architecture) == (smol, "LlamaForCausalLM")
    assert checkpoint.generation == GenerationDefaults(eos_token_ids=(2,))


def test_defaults_saved_by_transformers_are_read(tmp_path):
    values = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.1}
    values |= {"max_new_tokens": 99, "min_new_tokens": 2}
    GenerationConfig(do_sample=True, eos_token_id=[2, 30], **values).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"eos_token_id": 5}')
    assert Checkpoint.open(str(tmp_path)).generation == GenerationDefaults((2, 30), **values)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "top_k": None, "eos_token_id": None}, {}),
        ({"temperature": 0.7}, {"temperature": 0.7}),
        ({"temperature": 0.7, "do_sample": False}, {"temperature": 0.0}),
        ({"top_k": -1}, {"top_k": 0}),
        (None, {"top_p": 0.5}),
        (
            {"suppress_tokens": [-1, 7], "bad_words_ids": [[8], [5], [3, 7]], "begin_suppress_tokens": [8]},
            {"suppressed_token_ids": {7, 8}},
        ),
        (
            {"num_beams": 4, "typical_p": 1.0, "suppress_tokens": [], "forced_bos_token_id": 0},
            {"unsupported": ("forced_bos_token_id", "num_beams")},
        ),
    ],
)
def test_what_a_generation_file_means(defaults, generation, expected):
    assert defaults(generation, eos_token_id=5, top_p=0.5) == GenerationDefaults((5,), **expected)


@pytest.mark.parametrize("section", ["text_config", "decoder", "generator"])
def test_a_composite_config_gives_its_decoders_keys(defaults, section):
    inner = {"eos_token_id": [4, 6], "suppress_tokens": [9], "repetition_penalty": 1.2}
    for outer in {}, {"eos_token_id": None}, {"eos_token_id": [3]}:
        config = {section: inner, **outer}
        ours, theirs = defaults(None, **config), GenerationConfig.from_model_config(config)
        assert list(ours.eos_token_ids) == theirs.eos_token_id
        assert list(ours.suppressed_token_ids) == theirs.suppress_tokens
        assert ours.repetition_penalty == theirs.repetition_penalty
    assert defaults({"top_k": 3}, **{section: inner}) == GenerationDefaults((4, 6), top_k=3)


@pytest.mark.parametrize(
    ("key", "value"),
    [("bad_words_ids", [[3, 4]]), ("begin_suppress_tokens", [3]), ("sequence_bias", [[[3], -9.0]])],
)
def test_a_ban_that_we_cannot_keep_is_refused_whatever_the_options(defaults, key, value):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json sets {key}.*remove the key"):
        defaults({key: value})


def test_the_defaults_of_transformers_are_all_neutral(defaults):
    assert defaults(GenerationConfig._get_default_generation_params()).unsupported == ()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("temperature", bad) for bad in (-1, math.nan, math.inf, "0.7")),
        *(("eos_token_id", bad) for bad in (-1, [2, None], "2", True)),
        ("suppress_tokens", "7"),
        ("bad_words_ids", [7]),
        ("top_p", 1.5),
        ("top_k", 1.5),
        ("repetition_penalty", 0),
        ("max_new_tokens", 0),
        ("do_sample", "false"),
    ],
)
def test_a_bad_default_names_the_file_and_key(defaults, key, value):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json: '{key}' cannot be"):
        defaults({key: value})


def test_a_lost_optional_file_is_not_skipped(defaults, tmp_path):
    (tmp_path / "generation_config.json").symlink_to("gone")
    with pytest.raises(CheckpointError, match=r"generation_config\.json is a broken link"):
        defaults(None)


def test_a_folder_is_checked(tmp_path):
    (tmp_path / "weights.bin").touch()
    assert resolve_tokenizer(str(tmp_path)) == tmp_path
    with pytest.raises(CheckpointError, match=r"has no config\.json.*It has weights\.bin"):
        Checkpoint.open(str(tmp_path))
    with pytest.raises(CheckpointError, match=r"is a file.*GGUF"):
        Checkpoint.open(str(tmp_path / "weights.bin"))
    with pytest.raises(CheckpointError, match=r"Revision 'v1'.*is a folder"):
        Checkpoint.open(str(tmp_path), "v1")
