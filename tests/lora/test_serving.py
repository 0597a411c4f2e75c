"""Adapters over HTTP and KServe, and through the model manager."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace import LLM, LoRARequest, SamplingParams
from tests.kserve.clients import complete, grpc_client, http_client, refused
from tests.support.adapters import write_adapter
from tests.support.puppet import Strings
from tests.support.server import CHAT, COMPLETIONS, Server, finish, save_talking_toy, wait_until

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    base = save_talking_toy(folder / "toy")
    for seed, name in enumerate(("sql", "poems")):
        write_adapter(folder / name, base, seed)
    return folder


@pytest.fixture(scope="module")
def texts(folder):
    """What the Python API says, by model: a completion, and a chat's reply."""
    with LLM(folder / "toy", lora_config={}) as llm:
        params, texts = SamplingParams(max_tokens=16), {}
        for number, name in enumerate(("base", "sql", "poems")):
            lora = LoRARequest(name, number, folder / name) if number else None
            outputs = (
                llm.generate("Hello", params, lora_request=lora),
                llm.chat(HELLO, params, lora_request=lora),
            )
            texts[name] = tuple(each.outputs[0].text for each in outputs)
    assert len({text for pair in texts.values() for text in pair}) == 6
    return texts


@pytest.fixture(scope="module")
def server(folder):
    flags = "--served_model_name", "base", "--allow_model_management", "--grpc_port", 0
    lora = "--set", f"lora_config.lora_dir={folder / 'sql'}"
    with Server(folder / "toy", *flags, *lora, strings=Strings(folder / "strings")) as server:
        yield server


def text_of(server, **fields):
    return server.reply(COMPLETIONS, **fields)["choices"][0]["text"]


def post(server, path, **body):
    return server.request("POST", path, json.dumps(body))


def load(server, name, **config):
    parameters = {"config": json.dumps(config, default=str)} if config else {}
    return post(server, f"/v2/repository/models/{name}/load", parameters=parameters)


def unload(server, name):
    return post(server, f"/v2/repository/models/{name}/unload")


def parents(server):
    return {each["id"]: each.get("parent") for each in server.get("/v1/models").json()["data"]}


def test_every_protocol_chooses_an_adapter_by_the_models_name(server, texts):
    assert parents(server) == {"base": None, "sql": "base"}
    assert server.get("/v1/models/sql").json()["max_model_len"] == 8192
    server.wait_for_log("Serving sql on .*: an adapter of base")
    assert text_of(server) == texts["base"][0]
    for model in "base", "sql":
        completion, chat = texts[model]
        assert text_of(server, model=model) == completion
        reply = server.reply(CHAT, model=model)
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == (model, chat)
        message = post(server, "/v1/messages", model=model, messages=HELLO, max_tokens=16, temperature=0)
        assert message.json()["content"][0]["text"] == chat
        response = post(
            server, "/v1/responses", model=model, input=HELLO, max_output_tokens=16, temperature=0
        )
        assert response.json()["output"][0]["content"][0]["text"] == chat
        for client in grpc_client(server), http_client(server):
            assert client.is_model_ready(model)
            assert complete(client, model, "Hello", temperature=0) == [completion]
    assert post(server, "/tokenize", model="sql", prompt="Hello").status == 200


def test_lora_request_names_a_loaded_adapter_and_loads_nothing(server, folder, texts):
    lora = {"lora_name": "sql", "lora_int_id": 7, "lora_path": str(folder / "sql")}
    assert text_of(server, lora_request=lora) == texts["sql"][0]
    named = json.dumps({"lora_name": "sql"})
    assert complete(grpc_client(server), "base", "Hello", temperature=0, lora_request=named) == [
        texts["sql"][0]
    ]
    for bad, cause in [
        ({"lora_name": "poems", "lora_path": str(folder / "poems")}, "No adapter named 'poems'"),
        (lora | {"lora_path": str(folder / "poems")}, "cannot load a path"),
        (lora | {"lora_ckpt_source": "nemo"}, "nemo"),
        ({"lora_int_id": 7}, "lora_name"),
    ]:
        error = server.post(COMPLETIONS, lora_request=bad).error(400)
        assert error["param"] == "lora_request" and cause in error["message"]
    server.post(COMPLETIONS, model=str(folder / "poems")).error(404)
    assert parents(server).keys() == {"base", "sql"}


def test_unloading_an_adapter_drains_its_requests_alone(server, folder, texts):
    for _ in "loads", "changes nothing":
        assert load(server, "poems", lora_path=folder / "poems").status == 200
    assert parents(server)["poems"] == "base"
    both = server.post(COMPLETIONS, model="poems", lora_request={"lora_name": "sql"})
    assert "the model is the adapter 'poems'" in both.error(400)["message"]
    with ThreadPoolExecutor(1) as pool:
        with server.strings.pulled("hold"):
            running = server.begin_post(COMPLETIONS, model="poems")
            endless = server.begin_post(COMPLETIONS, model="sql", max_tokens=8000, ignore_eos=True)
            wait_until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 2)
            unloading = pool.submit(unload, server, "poems")
            wait_until(lambda: server.get("/v2/models/poems/ready").status != 200)
            server.post(COMPLETIONS, model="poems").error(503)
            with pytest.raises(TimeoutError):
                unloading.result(0.2)
            server.strings.pull("slow")
        assert finish(running).json()["choices"][0]["text"] == texts["poems"][0]
        assert unloading.result().status == 200
    assert server.metric("requests_running") == 1
    endless.close()
    server.strings.release("slow")
    server.post(COMPLETIONS, model="poems").error(404)
    server.post(COMPLETIONS, lora_request={"lora_name": "poems"}).error(400)
    grpc_client(server).load_model("poems")
    assert text_of(server, model="poems") == texts["poems"][0]
    grpc_client(server).unload_model("poems")


def test_a_load_that_fails_leaves_all_as_it_was(server, folder):
    dora, before = write_adapter(folder / "dora", folder / "toy", use_dora=True), parents(server)
    for name, config, status, cause in [
        ("dora", {"lora_path": dora}, "INVALID_ARGUMENT", "use_dora"),
        ("sql", {"lora_path": folder / "poems"}, "INVALID_ARGUMENT", "unload it first"),
        ("sql", {"model": folder / "toy"}, "INVALID_ARGUMENT", "unload it first"),
        ("base", {"lora_path": folder / "poems"}, "INVALID_ARGUMENT", "unload it first"),
        ("x", {"lora_path": folder / "poems", "base_model": "sql"}, "INVALID_ARGUMENT", "takes no adapters"),
        ("x", {"lora_path": folder / "poems", "base_model": "nobody"}, "NOT_FOUND", "nobody"),
        ("x", {"lora_path": folder / "poems", "dtype": "float32"}, "INVALID_ARGUMENT", "dtype"),
        (
            "x",
            {"model": folder / "toy", "lora_config": {"lora_dir": folder / "sql"}},
            "INVALID_ARGUMENT",
            "'sql' is taken",
        ),
        (
            "x",
            {"model": folder / "toy", "lora_config": {"lora_dir": dora}, "modeling_v2": "require"},
            "INVALID_ARGUMENT",
            "use_dora",
        ),
    ]:
        with refused(status, cause):
            grpc_client(server).load_model(name, config=json.dumps(config, default=str))
    assert parents(server) == before


def test_adapters_come_and_go_with_their_base(server, folder, texts):
    before, lora = parents(server), {"lora_dir": {"verse": folder / "poems"}}
    assert load(server, "second", model=folder / "toy", lora_config=lora).status == 200
    assert load(server, "query", lora_path=folder / "sql", base_model="second").status == 200
    assert parents(server) == before | {"second": None, "verse": "second", "query": "second"}
    assert (text_of(server, model="verse"), text_of(server, model="query")) == (
        texts["poems"][0],
        texts["sql"][0],
    )
    assert unload(server, "second").status == 200
    assert parents(server) == before


def test_without_the_permission_no_adapter_is_loaded(folder):
    with Server(folder / "toy", "--set", "lora_config={}") as server:
        assert load(server, "sql", lora_path=folder / "sql").status == 403


def test_the_chat_command_talks_to_its_adapter(folder, texts):
    command = [sys.executable, "-m", "tailrace", "chat", folder / "toy", "--temperature=0", "--max_tokens=16"]
    lora = ["--set", f"lora_config.lora_dir={folder / 'sql'}"]
    result = subprocess.run([*command, *lora], input="Hello", capture_output=True, text=True)
    assert result.stdout.strip() == texts["sql"][1].strip()
