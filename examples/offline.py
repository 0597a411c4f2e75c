"""Generates without a server: python examples/offline.py [MODEL]"""

import sys

from tailrace import LLM, GuidedDecodingParams, SamplingParams

with LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct") as llm:
    for output in llm.generate(["The capital of France is", "Water boils at"], SamplingParams(max_tokens=8)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

    question = [{"role": "user", "content": "Is the sea salty?"}]
    yes_or_no = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["Yes", "No"]))
    print("Salty:", llm.chat(question, yes_or_no).outputs[0].text)
