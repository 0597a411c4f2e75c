"""One request over every protocol."""

import numpy as np
import pytest
import tritonclient.grpc as triton
from smg_grpc_proto import trtllm_service_pb2 as smg
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import TrtllmServiceStub

from tests.support.models import SMOL
from tests.support.server import COMPLETIONS, Server

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def server(smol):
    with Server(SMOL, "--grpc_port", 0) as server:
        yield server


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"seed": 3},
        {
            "seed": 7,
            "temperature": 0.7,
            "top_p": 0.9,
            "top_k": 30,
            "repetition_penalty": 1.1,
            "presence_penalty": 0.3,
        },
    ],
)
def test_openai_kserve_and_smg_give_the_same_tokens(server, smol_tokenizer, sampling):
    fields = {"prompt": PROMPT, "max_tokens": 24, "temperature": None, "detokenize": False, **sampling}
    expected = server.reply(COMPLETIONS, **fields)["choices"][0]["token_ids"]
    assert len(expected) == 24

    text = triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([PROMPT], object))
    with triton.InferenceServerClient(
        server.grpc_address, channel_args=[("grpc.enable_http_proxy", 0)]
    ) as client:
        outputs = [triton.InferRequestedOutput("token_ids")]
        result = client.infer(SMOL, [text], outputs=outputs, parameters={"max_tokens": 24, **sampling})
    assert result.as_numpy("token_ids").ravel().tolist() == expected

    request = smg.GenerateRequest(
        tokenized={"input_token_ids": smol_tokenizer.encode(PROMPT)}, max_tokens=24, sampling_config=sampling
    )
    with server.channel() as channel:
        (response,) = TrtllmServiceStub(channel).Generate(request, timeout=60)
    assert list(response.complete.output_token_ids) == expected
