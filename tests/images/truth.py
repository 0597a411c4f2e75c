"""What transformers' own processor and model make of a conversation, in float32."""

import torch
import transformers

from tests.images.toys import load_processor

TOLERANCE = 1e-3


class Truth:
    def __init__(self, folder, **processor_options):
        self._options = {"processor_kwargs": processor_options} if processor_options else {}
        self.processor = load_processor(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, messages):
        return self.processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **self._options,
        )

    def ids(self, messages):
        return self.inputs(messages)["input_ids"][0].tolist()

    @torch.inference_mode()
    def answer(self, messages, count):
        """Greedy tokens, and their logprobs. It ends at no token."""
        inputs = self.inputs(messages)
        output = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=[],
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        return best.indices.tolist(), best.values.tolist()
