"""Metadata, the repository calls, and the encoders that those load."""

import json

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict

from tailrace.version import __version__
from tests.kserve.clients import TOY, complete, grpc_client, http_client, post, refused, tensors
from tests.support.models import EMBEDDER, RERANKER
from tests.support.server import Server

TEXTS = ["Berlin has 3.7 million inhabitants.", "The river runs past the mill."]


@pytest.fixture(scope="module")
def managed():
    with Server(None, "--grpc_port", 0, "--allow_model_management", ready=False) as server:
        assert server.get("/v2/health/ready").json() == {"ready": False, "error": "No model is loaded."}
        yield server


def plain(answer):
    return (
        answer if isinstance(answer, dict | list) else MessageToDict(answer, preserving_proto_field_name=True)
    )


def states(client):
    index = plain(client.get_model_repository_index())
    return {each["name"]: each["state"] for each in (index if isinstance(index, list) else index["models"])}


def test_metadata_and_config(client):
    about = plain(client.get_server_metadata())
    assert (about["name"], about["version"]) == ("tailrace", __version__)
    metadata = plain(client.get_model_metadata(TOY, "1"))
    assert (metadata["name"], metadata["versions"]) == (TOY, ["1"])
    shown = [(each["name"], each["datatype"], *map(int, each["shape"])) for each in metadata["outputs"]]
    assert shown == [
        ("text_output", "BYTES", -1),
        ("finish_reason", "BYTES", -1),
        ("token_ids", "INT32", -1, -1),
    ]
    config = plain(client.get_model_config(TOY))
    config = config.get("config", config)
    assert [(each["name"], each["data_type"], each.get("optional", False)) for each in config["input"]] == [
        ("text_input", "TYPE_STRING", False),
        ("streaming", "TYPE_BOOL", True),
        ("stream", "TYPE_BOOL", True),
    ]
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert plain(client.get_model_metadata("echo"))["name"] == "echo"


@pytest.mark.parametrize(("name", "version", "text"), [("a/b", "", "'a/b'"), (TOY, "2", "version '2'")])
def test_an_unknown_name_or_version(client, name, version, text):
    assert client.is_model_ready(TOY, "1") and not client.is_model_ready(name, version)
    for call in client.get_model_metadata, client.get_model_config:
        with refused("NOT_FOUND", text):
            call(name, version)
    with refused("NOT_FOUND", text):
        client.infer(name, tensors(client, text_input="a"), version)


def test_without_management_only_the_index_answers(client):
    for call in client.load_model, client.unload_model:
        with refused("PERMISSION_DENIED", "--allow_model_management"):
            call(TOY)
    assert states(client) == {TOY: "READY", "echo": "READY"}


def test_load_serve_and_unload(managed, connect, toy):
    name = f"loaded/by/{connect.__name__}"
    with connect(managed) as client:
        client.load_model(name, config=json.dumps({"model": str(toy), "max_seq_len": 64}))
        assert client.is_server_ready() and client.is_model_ready(name) and states(client)[name] == "READY"
        assert complete(client, name, "Hello", temperature=0)[0]
        with refused("INVALID_ARGUMENT", "64"):
            complete(client, name, "Hello", max_tokens=100)
        client.unload_model(name)
        assert not client.is_model_ready(name) and states(client)[name] == "UNAVAILABLE"
        with refused("NOT_FOUND", "does not exist"):
            complete(client, name, "Hello")
    assert name not in str(post(managed, "/v2/repository/index", {"ready": True}).json())


@pytest.mark.parametrize(
    ("config", "text"),
    [("{", "must hold JSON"), ("[]", "JSON object"), ('{"colour": 1}', "colour"), (" " * 70000, "65536")],
    ids=len,
)
def test_bad_configs(managed, connect, config, text):
    with connect(managed) as client, refused("INVALID_ARGUMENT", text):
        client.load_model("bad", config=config)


def test_files_and_unknown_parameters_are_refused(managed):
    with grpc_client(managed) as client, refused("INVALID_ARGUMENT", "cannot carry files"):
        client.load_model("bad", config="{}", files={"file:1/weights": b"0"})
    response = post(managed, "/v2/repository/models/bad/unload", {"parameters": {"force": True}})
    assert response.status == 400 and "'force'" in response.json()["error"]


def test_embeddings_are_those_of_v1(managed, connect):
    with connect(managed) as client:
        client.load_model(EMBEDDER)
        reply = post(managed, "/v1/embeddings", {"model": EMBEDDER, "input": TEXTS}).json()
        result = client.infer(EMBEDDER, tensors(client, text_input=TEXTS))
        assert result.as_numpy("embedding").tolist() == [each["embedding"] for each in reply["data"]]
        assert int(plain(client.get_model_metadata(EMBEDDER))["outputs"][0]["shape"][1]) == 384
        long = tensors(client, text_input="word " * 2000)
        with refused("INVALID_ARGUMENT", "truncate_prompt_tokens"):
            client.infer(EMBEDDER, long)
        result = client.infer(EMBEDDER, long, parameters={"truncate_prompt_tokens": 8})
        assert result.as_numpy("embedding").shape == (1, 384)
        with refused("INVALID_ARGUMENT", "Unknown field 'temperature'"):
            client.infer(EMBEDDER, long, parameters={"temperature": 1})
        with refused("INVALID_ARGUMENT", "holds 0 texts"):
            client.infer(EMBEDDER, tensors(client, text_input=np.array([], object)))


def test_scores_are_those_of_v1(managed):
    query = "How many people live in Berlin?"
    with http_client(managed) as client:
        client.load_model(RERANKER)
        scores = client.infer(RERANKER, tensors(client, query=query, documents=TEXTS)).as_numpy("scores")
    reply = post(managed, "/v1/rerank", {"model": RERANKER, "query": query, "documents": TEXTS}).json()
    assert dict(enumerate(scores.tolist())) == {
        each["index"]: each["relevance_score"] for each in reply["results"]
    }
