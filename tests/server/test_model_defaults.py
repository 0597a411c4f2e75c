"""What the checkpoint's files and the model options change in the server's answers."""

import shutil

from tests.support.server import CHAT, COMPLETIONS, Server, save_talking_toy
from tests.support.toy import save_toy


def variety(server, **fields):
    return len({server.reply(CHAT, **fields)["choices"][0]["message"]["content"] for _ in range(5)})


def ending(server, path, **fields):
    reply = server.reply(path, **fields)
    return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]


def test_the_request_beats_the_file_which_beats_the_built_in_default(tmp_path):
    folder = save_talking_toy(tmp_path, do_sample=True, top_k=1, max_new_tokens=5, eos_token_id=[2, 30])
    with Server(folder) as server:
        assert "top_k=1" in server.log
        assert variety(server, temperature=1.5) == 1
        assert variety(server, temperature=1.5, top_k=50) == 5
        assert ending(server, COMPLETIONS, max_tokens=None) == (5, "length")
        assert ending(server, COMPLETIONS, max_tokens=7) == (7, "length")
        assert ending(server, COMPLETIONS, logit_bias={30: 100}) == (1, "stop")
        assert ending(server, COMPLETIONS, logit_bias={30: 100}, ignore_eos=True) == (16, "length")
    with Server(folder, "--generation-config", "trtllm") as server:
        assert "top_k" not in server.log
        assert variety(server, temperature=1.5) == 5
        assert ending(server, COMPLETIONS, logit_bias={30: 100}) == (1, "stop")


def test_chat_also_ends_at_the_tokenizers_eos(tmp_path):
    template = "{{ greeting }}{% for d in documents or [] %}{{ d.text }}{% endfor %}{{ messages[0].content }}"
    with Server(save_talking_toy(tmp_path, eos_token_id=0), "--chat_template", template) as server:
        assert ending(server, CHAT, logit_bias={2: 100}) == (1, "stop")
        assert ending(server, COMPLETIONS, logit_bias={2: 100}) == (16, "length")
        fields = {"chat_template_kwargs": {"greeting": "one"}, "documents": [{"text": " two "}]}
        assert server.reply(CHAT)["usage"]["prompt_tokens"] == 1
        assert server.reply(CHAT, **fields)["usage"]["prompt_tokens"] == 3


def test_without_a_tokenizer_ids_go_in_and_come_out(tmp_path):
    with Server(save_toy(tmp_path), "--skip_tokenizer_init") as server:
        fields = {"prompt": [3, 4], "ignore_eos": True, "logprobs": 1}
        (choice,) = server.reply(COMPLETIONS, **fields)["choices"]
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        events = server.post(COMPLETIONS, stream=True, **fields).events()
        assert [token for event in events for token in event["choices"][0]["token_ids"]] == choice[
            "token_ids"
        ]
        for path, fields in (COMPLETIONS, {}), (CHAT, {}), (COMPLETIONS, {"prompt": [3], "stop": "a"}):
            assert "skip_tokenizer_init" in server.post(path, **fields).error(400)["message"]


def test_a_setting_that_we_lack_stops_the_load_unless_the_file_is_turned_off(tmp_path):
    folder = save_talking_toy(tmp_path, no_repeat_ngram_size=3)
    with Server(folder, ready=False) as server:
        assert server.process.wait(60) == 1
        assert "no_repeat_ngram_size" in server.log
    with Server(folder, "--generation_config", "trtllm") as server:
        assert server.post(COMPLETIONS).status == 200


def test_a_checkpoint_cut_short_is_never_served(talking_toy, tmp_path):
    folder = shutil.copytree(talking_toy, tmp_path / "cut")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[: -(2**20)])
    with Server(folder, ready=False) as server:
        assert server.process.wait(60) == 1
        _, error = server.log.splitlines()
        assert error.startswith("tailrace: error: ")
        assert "model.safetensors" in error
