"""Ranks as actors on a Ray cluster of two nodes, each with two CPUs."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.ranks import have_ended, prompt
from tests.support.server import COMPLETIONS, Server, finish, save_talking_toy, wait_until
from tests.support.toy import TOY
from tests.support.truth import transformers_logprobs

pytestmark = pytest.mark.slow
# Two threads take all of a node, so each rank is on one of its own.
ON_BOTH_NODES = ("--tp_size", 2, "--threads", 2, "--orchestrator_type", "ray")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return save_talking_toy(tmp_path_factory.mktemp("toy"))


def one_on_each_node(cluster):
    (first,), (second,) = cluster.actors("ray::RankActor")
    return first, second


def test_ranks_on_two_nodes_answer_as_transformers_and_end_with_a_killed_server(ray_cluster, toy):
    with Server(toy, *ON_BOTH_NODES) as server:
        ids = prompt(40)
        (choice,) = server.reply(COMPLETIONS, prompt=ids, echo=True, logprobs=0, max_tokens=0)["choices"]
        theirs = transformers_logprobs(toy, ids)[np.arange(39), ids[1:]]
        assert np.abs(choice["logprobs"]["token_logprobs"][1:] - theirs).max() < 1e-3
        assert server.reply(COMPLETIONS, ignore_eos=True)["usage"]["completion_tokens"] == 16
        ranks = one_on_each_node(ray_cluster)
        server.process.kill()
        wait_until(lambda: have_ended(ranks))


@pytest.mark.parametrize("is_busy", [True, False], ids=["busy", "idle"])
def test_a_dead_actor_fails_the_requests_and_ends_the_server_and_the_other_actor(ray_cluster, toy, is_busy):
    with Server(toy, *ON_BOTH_NODES) as server:
        ranks = one_on_each_node(ray_cluster)
        if is_busy:
            pending = server.begin_post(COMPLETIONS, max_tokens=8000, ignore_eos=True)
            server.wait_for_metrics(requests_running=1)
        ranks[1].kill()
        if is_busy:
            assert "engine has failed" in finish(pending).error(500)["message"]
        assert server.process.wait(60) == 1
        assert " is lost" in server.log
        wait_until(lambda: have_ended(ranks))


def test_a_cluster_without_room_is_named_and_keeps_no_claim(ray_cluster, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TOY | {"architectures": ["LlamaForCausalLM"]}))
    program = """
import sys, ray, tailrace
from tailrace.backends.ranks import actors
actors.PLACEMENT_SECONDS = 0.5
ranks = dict(tensor_parallel_size=2, threads=3, orchestrator_type="ray")
try:
    tailrace.LLM(sys.argv[1], skip_tokenizer_init=True, **ranks)
except tailrace.ConfigError as error:
    print(error, {each["state"] for each in ray.util.placement_group_table().values()})
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert "could not place 2 ranks with 3 CPU each" in output and "{'REMOVED'}" in output
