import gc
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
import transformers

from tailrace import LLM, EngineError, GuidedDecodingParams, SamplingParams
from tailrace.backends.autodeploy import weights
from tests.autodeploy.sweep import TOLERANCE, largest_error, serve
from tests.autodeploy.toys import save_toy, true_logprobs
from tests.support.models import SMOL
from tests.support.processors import check_processors
from tests.support.server import CHAT, ROOT, Server

GPT2 = "openai-community/gpt2"
TEXT = "The river runs past the old mill, where the miller's two daughters  sell 12 kinds of bread. " * 4
SCORE = SamplingParams(max_tokens=12, prompt_logprobs=0)


@pytest.mark.parametrize(
    ("name", "options", "mean_error"), [(GPT2, {}, 1e-4), (SMOL, {"modeling_v2": "off"}, 0.02)]
)
def test_real_weights(name, options, mean_error):
    truth = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    with LLM(name, device="cpu", **options) as llm:
        assert llm.args.backend == "autodeploy"
        output = llm.generate(TEXT, SCORE)
        assert output.prompt_token_ids == ids
        (choice,) = output.outputs
        expected = true_logprobs(truth, ids + choice.token_ids)
        ours = [
            scores[token].logprob for token, scores in zip(ids[1:], choice.prompt_logprobs[1:], strict=True)
        ]
        assert np.abs(ours - expected[range(len(ids) - 1), ids[1:]].numpy()).mean() < mean_error
        assert choice.token_ids == expected[len(ids) - 1 : -1].argmax(dim=1).tolist()

        again = llm.generate(TEXT, SamplingParams(max_tokens=12))
        assert again.cached_tokens >= 64 and again.outputs[0].text == choice.text
        guided = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["ebb", "flood"]))
        assert llm.generate("The tide is at", guided).outputs[0].text in ("ebb", "flood")


def test_the_server_and_the_bench(tmp_path):
    with Server(SMOL, "--backend", "_autodeploy") as server:
        assert "autodeploy LlamaForCausalLM with paged attention" in server.log
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in server.reply(CHAT, messages=question)["choices"][0]["message"]["content"]
    save_toy("gpt2", tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"task_id": 0, "input_ids": [5, 6, 7], "output_tokens": 4}\n')
    flags = [
        "--dataset",
        tmp_path / "rows.jsonl",
        "--skip_tokenizer_init",
        "--report_json",
        tmp_path / "report.json",
    ]
    command = [sys.executable, "-m", "tailrace", "bench", "--model", tmp_path, "throughput", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0 and "No route serves the architecture 'GPT2LMHeadModel'" in result.stderr, (
        result.stderr
    )
    assert json.loads((tmp_path / "report.json").read_text())["engine"]["backend"] == "autodeploy"


def test_weights_are_held_once(smol):
    gc.collect()
    before = psutil.Process().memory_info().rss
    with LLM(smol, backend="autodeploy", skip_tokenizer_init=True, device="cpu") as llm:
        llm.generate([5, 6, 7])
        assert psutil.Process().memory_info().rss - before < 1.5 * 269e6
        loaded = psutil.Process().memory_info().rss
    assert loaded - psutil.Process().memory_info().rss > 200e6  # 135M weights of 12 bits or more


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "jamba"])
def test_every_matrix_is_quantized_experts_too(model_type, tmp_path):
    truth = save_toy(model_type, tmp_path)
    with serve(tmp_path, quantization="q8_0") as llm:
        module = llm._service._engine._backend.model.module
        experts = [each for name, each in module.named_parameters() if "experts" in name and each.ndim == 3]
        assert experts and all(isinstance(each, weights.Weight) for each in experts)
        assert " in q8_0 and 0 MB in torch" in llm._service.info.summary
        ids = list(range(30, 90))
        scores = llm.generate(ids, SCORE).outputs[0].prompt_logprobs[1:]
    expected = true_logprobs(truth, ids)[range(59), ids[1:]].numpy()
    assert 1e-4 < np.median(np.abs([next(iter(each.values())).logprob for each in scores] - expected)) < 0.08


@pytest.mark.parametrize("model_type", ["mamba", "gemma3_text"])
def test_a_bfloat16_checkpoint(model_type, tmp_path):
    save_toy(model_type, tmp_path).bfloat16().save_pretrained(tmp_path)
    with serve(tmp_path, dtype="float32") as llm:
        truth = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        assert largest_error(llm, truth) < TOLERANCE


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3_next"])
def test_preemption_changes_nothing(model_type, tmp_path):
    save_toy(model_type, tmp_path)
    prompts, params = [[20 + n] * 9 for n in range(4)], SamplingParams(max_tokens=60, ignore_eos=True)
    with serve(tmp_path, kv_cache_config={"max_tokens": 192}) as llm:
        together = [each.outputs[0].token_ids for each in llm.generate(prompts, params)]
        assert llm._service.metrics.engine.preemptions
        assert together == [llm.generate(prompt, params).outputs[0].token_ids for prompt in prompts]


def test_a_sequence_that_the_model_fails_on_fails_alone(tmp_path):
    save_toy("roberta", tmp_path)  # Its last positions do not exist.
    with serve(tmp_path) as llm:
        other = llm.generate_async([30, 31], SamplingParams(max_tokens=100, ignore_eos=True))
        with pytest.raises(EngineError):
            llm.generate([30] * 255, SamplingParams(max_tokens=1))
        assert other.result().outputs[0].length == 100


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_a_token_that_fails_in_a_shared_pass_spoils_no_other_request(cache, tmp_path):
    def refuse(_, args):
        if (args[0] == 299).any():
            raise IndexError("no such row")

    save_toy("gpt2", tmp_path)
    shared, params = list(range(30, 70)), SamplingParams(max_tokens=8, ignore_eos=True)
    with serve(tmp_path, max_num_tokens=256, kv_cache_config={"dtype": cache}) as llm:
        alone = llm.generate(shared, params, cache_salt="alone").outputs[0].token_ids
        llm._service._engine._backend.model.module.get_input_embeddings().register_forward_pre_hook(refuse)
        bad = [*shared, 299, *shared]
        first, good = (llm.generate_async(prompt, params) for prompt in (bad, shared))
        with pytest.raises(EngineError):
            first.result()
        assert good.result().outputs[0].token_ids == alone and good.cached_tokens == 32
        with pytest.raises(EngineError):  # From the prefix cache, which now covers the token.
            llm.generate(bad, params)


def test_logits_processors(tmp_path):
    save_toy("llama", tmp_path)
    with serve(tmp_path, max_seq_len=16) as llm:
        check_processors(llm)
