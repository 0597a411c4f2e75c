"""Any number of cache groups, on the real kernels."""

import pytest

from tailrace import LLM, SamplingParams
from tailrace.ops.caches import FULL, STATE, CacheLayout, CacheSpec
from tailrace.ops.graph import Tracer
from tests.engine.test_speculation import NGRAM, PARAMS, PROMPTS
from tests.support.speculation import outputs
from tests.support.toy import save_toy

WINDOWS = [5, 0, 37]


def test_layers_with_three_kinds_of_cache_answer_as_if_all_kept_every_block(tmp_path, free_rows, monkeypatch):
    apply = Tracer._apply

    def with_own_window(self, op, *arguments, **settings):
        """No published family has two sizes of window yet."""
        if op == "paged_attention":
            settings["window"] = WINDOWS[settings["layer"]]
        return apply(self, op, *arguments, **settings)

    monkeypatch.setattr(Tracer, "_apply", with_own_window)
    folder, options = save_toy(tmp_path, num_hidden_layers=3), {"skip_tokenizer_init": True, "device": "cpu"}
    prompts = [*PROMPTS, list(range(3, 73))]
    params = [*PARAMS, SamplingParams(max_tokens=40, logprobs=1, use_beam_search=True, n=3)]
    with pytest.MonkeyPatch.context() as patch:
        layout_of = CacheLayout.of
        patch.setattr(CacheLayout, "of", lambda nodes, shape, context: layout_of(nodes, shape, 0))
        with LLM(folder, speculative_config=None, **options) as llm:
            assert [group.spec for group in llm._service.info.cache_groups] == [FULL]
            expected = outputs(llm, prompts, params)
    with LLM(folder, speculative_config=NGRAM, kv_cache_config={"max_tokens": 192}, **options) as llm:
        specs = [group.spec for group in llm._service.info.cache_groups]
        assert specs == [FULL, CacheSpec("sliding_window", 5), CacheSpec("sliding_window", 37)]
        assert outputs(llm, prompts, params) == outputs(llm, prompts, params) == expected
        stats = llm._service.metrics.engine
    assert stats.preemptions and stats.accepted and not stats.blocks_in_use


@pytest.mark.parametrize(
    ("spec", "positions", "blocks"),
    [
        (FULL, 65, range(3)),
        (CacheSpec("sliding_window", 2), 64, range(1, 2)),
        (CacheSpec("sliding_window", 1), 64, range(2, 2)),
        (CacheSpec("sliding_window", 35), 65, range(3)),
        (STATE, 64, range(1, 2)),
        (STATE, 65, range(2, 3)),
    ],
)
def test_the_blocks_that_a_sequence_resumes_from(spec, positions, blocks):
    assert spec.blocks_to_resume(positions, 32) == blocks
