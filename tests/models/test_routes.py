import subprocess
import sys

import pytest

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models import NoTarget, registered_routes, registry, resolve_target, routes

LLAMA = ModelConfig({"architectures": ["LlamaForCausalLM"]})


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_routes", dict(registry._routes))


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_route_serves_each_of_its_names():
    @routes("A", "B")
    def route(model_config, llm_args, compute_capability):
        if compute_capability:
            raise NoTarget("not on a GPU")
        return int

    assert registered_routes()["A"] is registered_routes()["B"] is route
    config = ModelConfig({"architectures": ["B"]})
    assert resolve_target(config, LlmArgs(model="m")) is int
    with pytest.raises(NoTarget, match="not on a GPU"):
        resolve_target(config, LlmArgs(model="m"), (9, 0))


@pytest.mark.parametrize("names", [("New", "Qwen2ForCausalLM", "Newer"), ("New", "New")])
def test_conflict_registers_none_of_the_names(names):
    before = dict(registered_routes())
    with pytest.raises(ValueError, match=names[1]):
        routes(*names)(print)
    assert registered_routes() == before


def test_duplicate_raises_when_optimized():
    result = python("-O", "-c", "from tailrace.models import routes; routes('LlamaForCausalLM')(print)")
    assert "ValueError: LlamaForCausalLM already has a route" in result.stderr


def test_decorator_without_names_is_refused():
    with pytest.raises(TypeError, match="architecture names"):
        routes(print)


def test_modeling_v2():
    for mode in ("auto", "require"):
        assert resolve_target(LLAMA, LlmArgs(model="m", modeling_v2=mode)).__name__ == "Llama"
    with pytest.raises(ValueError, match="modeling_v2='off'"):
        resolve_target(LLAMA, LlmArgs(model="m", modeling_v2="off"))


def test_target_is_imported_only_when_returned():
    script = """
import contextlib, sys
from tailrace.checkpoint import ModelConfig
from tailrace.models import NoTarget, registered_routes

def show():
    print([name for name in sys.modules if name.endswith(".modeling")])

with contextlib.suppress(NoTarget):
    registered_routes()["Qwen2ForCausalLM"](ModelConfig({"hidden_act": "relu"}), None, None)
show()
registered_routes()["Qwen3ForCausalLM"](ModelConfig({}), None, None)
show()
"""
    assert python("-c", script).stdout.splitlines() == ["[]", "['tailrace.models.qwen3.modeling']"]
