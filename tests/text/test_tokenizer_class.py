"""Every native family, under every tokenizer class, against AutoTokenizer."""

import json
import shutil
from functools import cache

import pytest
import tokenizers
from transformers import AutoTokenizer
from transformers.models.auto import tokenization_auto

from tailrace.text import Tokenizer
from tailrace.text.pipeline import AS_WRITTEN, DEFAULT_CLASSES, FORCED_CLASSES
from tests.support.toy import FAMILIES
from tests.text.toy_tokenizers import byte_level_document, sentencepiece_document, write_tokenizer

TEXTS = [
    *("नमस्ते दुनिया", "สวัสดีชาวโลก", "வணக்கம் உலகம்", "বাংলা ভাষা", "مَرْحَبًا بِالْعَالَمِ", "שָׁלוֹם עוֹלָם"),
    *("你好，世界", "こんにちは世界", "안녕하세요 세계", "Привет, мир", "Καλημέρα", "Vie\u0302\u0323t Nam"),
    *("It's HelloWorld, I'LL pay 1234567", " a  b\n\n\tc/d ", "👩‍👩‍👧 ok"),
]
MODEL_TYPES = sorted({*FAMILIES, "gemma3_text", "ministral", "qwen4_exp_text", "kimi_k2"})
BYTE_LEVEL_CLASSES = ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"]
ANY_FILES_CLASSES = [None, "TokenizersBackend", "PreTrainedTokenizerFast", "LlamaTokenizerFast"]


@cache
def _trained(is_byte_level):
    """Trained without splitting until each text is one token, so that every split shows in the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if is_byte_level:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    tokenizer.train_from_iterator(TEXTS, tokenizers.trainers.BpeTrainer(show_progress=False))
    return json.loads(tokenizer.to_str())["model"]


def document_of(is_byte_level):
    document = byte_level_document() if is_byte_level else sentencepiece_document(bos=None)
    model, trained = document["model"], _trained(is_byte_level)
    pieces = dict.fromkeys([*model["vocab"], *trained["vocab"]])
    model.update(vocab={piece: i for i, piece in enumerate(pieces)}, merges=trained["merges"])
    return document | {"added_tokens": []}


def ids_of(tokenizer):
    return [tokenizer.encode(text) for text in [*TEXTS, "</s>".join(TEXTS)]]


def assert_same_as_transformers(folder):
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    case = (folder / "tokenizer_config.json").read_text()
    assert ids_of(ours) == ids_of(theirs), case
    assert list(map(ours.decode, ids_of(ours))) == theirs.decode(ids_of(ours), skip_special_tokens=True), case
    return theirs


def test_the_vocabulary_tells_the_classes_apart(tmp_path):
    for is_byte_level, names in (True, BYTE_LEVEL_CLASSES), (False, ["LlamaTokenizer", "GemmaTokenizer"]):
        results = set()
        for name in AS_WRITTEN, *names:
            write_tokenizer(tmp_path, document_of(is_byte_level), tokenizer_class=name)
            results.add(str(ids_of(AutoTokenizer.from_pretrained(tmp_path))))
        assert len(results) == 1 + len(names)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_family_gets_the_ids_of_transformers_whatever_class_it_declares(tmp_path, model_type):
    cases = [(True, name) for name in (*ANY_FILES_CLASSES, *BYTE_LEVEL_CLASSES)]
    cases += [(False, name) for name in (*ANY_FILES_CLASSES, "GemmaTokenizer")]
    if model_type.startswith("gemma"):  # Its default class cannot use a byte-level vocabulary.
        cases.remove((True, None))
    for number, (is_byte_level, name) in enumerate(cases):
        folder, saved = tmp_path / str(number), tmp_path / f"{number}-saved"
        write_tokenizer(folder, document_of(is_byte_level), model_type, tokenizer_class=name or ...)
        assert_same_as_transformers(folder).save_pretrained(saved)
        shutil.copy(folder / "config.json", saved)
        assert_same_as_transformers(saved)


@pytest.mark.parametrize("name", [None, "BertTokenizerFast", "PreTrainedTokenizerFast"])
def test_bert_gets_the_ids_of_transformers(tmp_path, name):
    trained = tokenizers.BertWordPieceTokenizer(lowercase=False)
    trained.train_from_iterator(TEXTS, min_frequency=1, show_progress=False)
    options = {"tokenizer_class": name or ..., "bos_token": ..., "eos_token": ...}
    document = json.loads(trained.to_str())
    document["post_processor"] = {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]}
    write_tokenizer(tmp_path, document, "bert", **options)
    assert ids_of(Tokenizer.load(tmp_path)) == ids_of(AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("model_type", ["qwen4_exp", "qwen3", "phi3"])
@pytest.mark.parametrize("place", ["config.json", "auto_map"])
def test_a_class_that_is_declared_in_other_ways(tmp_path, model_type, place):
    declared = {"tokenizer_class": "GPT2Tokenizer"}
    if place == "auto_map":
        options = declared | {place: {"AutoTokenizer": ["own.Tokenizer", None]}}
    else:
        options = {"files": {place: declared | {"model_type": model_type}}}
    assert_same_as_transformers(write_tokenizer(tmp_path, document_of(True), model_type, **options))


def test_the_tables_are_those_of_transformers():
    theirs = tokenization_auto.TOKENIZER_MAPPING_NAMES
    assert {model_type: theirs[model_type] for model_type in DEFAULT_CLASSES} == DEFAULT_CLASSES
    overruling = tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    forced = {each for each in DEFAULT_CLASSES if each in overruling or theirs[each] == AS_WRITTEN}
    assert forced == set(FORCED_CLASSES)
