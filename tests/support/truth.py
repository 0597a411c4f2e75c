"""Log-probabilities from transformers and from us, in the same form."""

import numpy as np
import torch
import transformers

from tailrace import SamplingParams


def real_text():
    """Prose that ships with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in ("execmodel", "objects", "customization"))


def transformers_logprobs(folder, ids, dtype="float32"):
    """[position, token]: row i predicts token i + 1."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), experts_implementation="eager"
    )
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].float().log_softmax(-1).numpy()


def scored(llm, ids, new_tokens=0, alternatives=5, lora_request=None):
    """The whole sequence, and (rows, tokens, logprobs) for all that we report along it."""
    params = SamplingParams(
        max_tokens=new_tokens, logprobs=alternatives, prompt_logprobs=alternatives, ignore_eos=True
    )
    (output,) = llm.generate(ids, params, lora_request=lora_request).outputs
    entries = [
        (row, token, entry.logprob)
        for row, entries in enumerate(output.prompt_logprobs[1:] + output.logprobs)
        for token, entry in entries.items()
    ]
    return ids + output.token_ids, tuple(map(np.array, zip(*entries, strict=True)))


def transformers_probabilities(logits, prompt, settings):
    """What transformers would draw from, under those sampling settings."""
    scores = torch.from_numpy(logits)[None].double()
    for name, processor in [
        ("repetition_penalty", transformers.RepetitionPenaltyLogitsProcessor),
        ("temperature", transformers.TemperatureLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ]:
        if name in settings:
            scores = processor(settings[name])(torch.tensor([prompt]), scores)
    return scores.softmax(-1)[0].numpy()
