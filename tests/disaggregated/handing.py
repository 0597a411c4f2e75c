"""Hands blocks from one service to another in this process, with no HTTP between."""

from contextlib import ExitStack, contextmanager

import numpy as np
from msgspec.structs import replace

from tailrace import SamplingParams
from tailrace.config import LlmArgs
from tailrace.engine.kv_transfer import KvTransfer, pieces_of
from tailrace.service import Generation, ModelService, Reader


@contextmanager
def services(folder, count=2, kv=(), **options):
    """With no prefix cache, so that blocks can come only from the other."""
    cache = {"max_tokens": 1024, "enable_block_reuse": False, **dict(kv)}
    settings = {"model": folder, "skip_tokenizer_init": True, "cache_transceiver_config": {}, "device": "cpu"}
    args = LlmArgs.parse(settings | {"kv_cache_config": cache} | options)
    with ExitStack() as cleanup:
        made = []
        for _ in range(count):
            made.append(service := ModelService(args, has_peers=True))
            cleanup.callback(service.shutdown)
        yield made


def run(service, prompt, max_tokens, **changes):
    params = SamplingParams(max_tokens=max_tokens, logprobs=3, ignore_eos=True, detokenize=False)
    request = service.admission.admit(service.prompts.from_ids(prompt), params)
    generation = Generation([request], None, streaming=False)
    service.submit([generation], divert=lambda requests: service.resume([replace(requests[0], **changes)]))
    reader = Reader(generation)
    assert reader.wait(240)
    reader.read()
    return generation.choices[0]


def handed_over(sender, receiver, prompt, max_tokens, spoil=lambda piece, data: data):
    positions = len(prompt) - 1
    sent = run(sender, prompt[: positions + (positions % 32 == 0)], 0, pin_positions=positions)
    request = replace(sent.for_engine(False, []), prompt=prompt)
    assert receiver.run_between_steps(KvTransfer.reserve, request, 0, positions).result(60) == "reserved"
    for piece in pieces_of(sender.info, positions, 0):
        data = sender.run_between_steps(KvTransfer.read, sent.id, piece).result(60)
        assert len(data) == piece.size
        assert receiver.run_between_steps(KvTransfer.write, sent.id, piece, spoil(piece, data)).result(60)
    sender.run_between_steps(KvTransfer.release, sent.id)
    assert receiver.run_between_steps(KvTransfer.seal, request).result(60)
    choice = run(receiver, prompt, max_tokens, fork_from=sent.id)
    assert choice.cached_tokens == positions
    return choice.token_ids, choice.scores


def check_handover(folder, lengths, max_tokens, spoils=True, **options):
    with services(folder, **options) as (sender, receiver):
        assert sender.identity == receiver.identity
        for length in lengths:
            prompt = np.random.default_rng(length).integers(3, 70, length).tolist()
            ours = handed_over(sender, receiver, prompt, max_tokens)
            alone = run(sender, prompt, max_tokens)
            assert ours == (alone.token_ids, alone.scores)
        # The answer does hang on each pool's blocks.
        for pool in {piece.group for piece in pieces_of(sender.info, length - 1, 0)} if spoils else ():

            def spoil(piece, data, pool=pool):
                return bytes(len(data)) if piece.group == pool else data

            assert handed_over(sender, receiver, prompt, max_tokens, spoil) != ours
