"""llama.cpp's files through `LLM`, against transformers."""

import json

import numpy as np
import pytest

from tailrace import LLM
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.tensor import SUPPORTED
from tests.gguf.toys import FILES, FLOAT_TOYS, LOW_BIT_TYPES, SPLIT, TOY_OF_TYPE, edited, save_source
from tests.support.toy import edit_config
from tests.support.truth import scored, transformers_logprobs


def prompt(length):
    return np.random.default_rng(0).integers(70, size=length).tolist()


def errors(path, source, length, **options):
    with LLM(path, skip_tokenizer_init=True, max_num_tokens=100, **options) as llm:
        ids, (rows, tokens, ours) = scored(llm, prompt(length), new_tokens=40)
    return np.abs(ours - transformers_logprobs(source, ids)[rows, tokens])


def weights_of(model):
    return {name: tensor.read() for name, tensor in Checkpoint.open(str(model)).tensors().items()}


@pytest.mark.parametrize("toy", FLOAT_TOYS)
def test_a_float32_file_answers_as_its_safetensors_do(tmp_path, toy):
    """Far enough to pass the context from which the toys' RoPE scalings start."""
    assert errors(FILES / f"{toy}.gguf", save_source(tmp_path, toy), 1500).max() < 1e-3


@pytest.mark.parametrize("toy", FLOAT_TOYS)
def test_a_float32_file_reads_as_its_safetensors_do(tmp_path, toy):
    np.testing.assert_equal(weights_of(FILES / f"{toy}.gguf"), weights_of(save_source(tmp_path, toy)))


@pytest.mark.parametrize(
    ("toy", "key", "value"),
    [
        ("qwen3", "attention_factor", 0.8),
        ("qwen3", "attention_factor", 1.0),
        ("qwen3", "attn_factor", 0.8782488562869419),  # As DeepSeek-R1-0528-Qwen3-8B has it.
        ("deepseek2", "attention_factor", 1.4),
        ("gpt-oss", "attention_factor", 0.9),
    ],
)
def test_yarns_attention_factor_takes_effect_as_in_the_source(tmp_path, toy, key, value):
    """llama.cpp's converter writes either key of the source's config as `yarn_attn_factor`."""
    source = save_source(tmp_path / "source", toy)
    rope = json.loads((source / "config.json").read_text())["rope_parameters"]
    edit_config(source, rope_parameters=rope | {key: value})
    path = edited(tmp_path, toy, {f"{toy}.rope.scaling.yarn_attn_factor": value})
    assert errors(path, source, 100, dtype="float32").max() < 1e-3


def test_every_supported_type_is_covered_here():
    """But for MXFP4, which only experts have: see test_families.py."""
    covered = {*TOY_OF_TYPE, *(kind for kind, _ in LOW_BIT_TYPES.values())} - {"q4_k_m"}
    assert {kind.name.lower() for kind in SUPPORTED} == covered | {"f32", "mxfp4"}


@pytest.mark.parametrize("kind", TOY_OF_TYPE)
def test_a_type_reads_close_to_the_weights_it_was_made_from(tmp_path, kind):
    tensors = Checkpoint.open(str(FILES / f"{kind}.gguf")).tensors()
    dtypes = {"f16": {"float16"}, "bf16": {"bfloat16"}, "q4_k_m": {"q4_k", "q6_k"}}.get(kind, {kind})
    assert {tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2} == dtypes
    for name, original in weights_of(save_source(tmp_path, TOY_OF_TYPE[kind])).items():
        assert np.linalg.norm(tensors[name].read() - original) < 0.1 * np.linalg.norm(original), name


@pytest.mark.parametrize("kind", TOY_OF_TYPE)
def test_a_type_answers_as_its_dequantized_weights_do(tmp_path, kind):
    path = FILES / f"{kind}.gguf"
    error = errors(path, save_source(tmp_path, TOY_OF_TYPE[kind], weights_of(path)), 200)
    if kind in ("f16", "bf16"):
        assert error.max() < 0.03  # The KV cache is in float16.
    else:
        # Rounding transformers' own activations to 8 bits costs 0.05 here, and 5-bit weights cost 0.4.
        assert error.mean() < 0.08
        assert error.max() < 1


def test_low_bit_types_read_close_to_the_weights_they_were_made_from(tmp_path):
    tensors, bounds = Checkpoint.open(str(FILES / "low_bits.gguf")).tensors(), dict(LOW_BIT_TYPES.values())
    assert {tensor.dtype for tensor in tensors.values()} == {*bounds, "float32"}
    for name, original in weights_of(save_source(tmp_path, "two_layers")).items():
        error = np.linalg.norm(tensors[name].read() - original) / np.linalg.norm(original)
        assert error <= bounds.get(tensors[name].dtype, 0), name


def test_a_mixture_of_low_bit_types_answers_as_its_dequantized_weights_do(tmp_path):
    path = FILES / "low_bits.gguf"
    source = save_source(tmp_path, "two_layers", weights_of(path))
    error = errors(path, source, 200)
    assert error.mean() < 0.08
    assert error.max() < 1
    assert errors(path, source, 50, dtype="float32").max() < 1e-3


@pytest.mark.parametrize("part", SPLIT)
def test_any_part_of_a_split_set_answers_as_the_whole_file_does(part):
    answers = []
    for name in (part, "q4_0.gguf"):
        with LLM(FILES / name) as llm:
            answers.append(scored(llm, prompt(50), new_tokens=10))
    np.testing.assert_equal(*answers)


def test_a_slice_of_interleaved_rows_must_be_whole_heads():
    query = Checkpoint.open(str(FILES / "q4_0.gguf")).tensors()["model.layers.0.self_attn.q_proj.weight"]
    np.testing.assert_equal(query.rows(16, 48).read(), query.read()[16:48])
    with pytest.raises(IndexError, match="interleaved head"):
        query.rows(0, 8)
