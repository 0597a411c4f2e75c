"""What the registry claims, held against the source tree and the tests."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from tailrace import models
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import TailraceError
from tailrace.layers.weights import Weights
from tailrace.ops import Ops
from tailrace.ops.cpu import CpuDevice, CpuStore
from tailrace.ops.graph import Tracer
from tailrace.ops.reference import ReferenceOps
from tests.support.toy import FAMILIES, save_toy

SOURCE, TESTS = Path(models.__file__).parent, Path(__file__).parents[1]
PACKAGES = sorted(path.parent.name for path in SOURCE.glob("*/routing.py"))
OPS = [name for name, _ in inspect.getmembers(Ops, inspect.isfunction) if not name.startswith("_")]


def nodes_of(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def calls_in(folder):
    return {node.attr for path in (TESTS / folder).glob("*.py") for node in nodes_of(path, ast.Attribute)}


def test_every_family_is_registered_and_has_a_parity_test():
    assert sorted(path.parent.name for path in SOURCE.glob("*/modeling.py")) == PACKAGES
    assert (
        sorted({route.__module__.split(".")[2] for route in models.registered_routes().values()}) == PACKAGES
    )
    encoders = {"BertModel", "ModernBertModel", "Qwen3Model"}  # in tests/encoders
    decoders = {f"{name}ForCausalLM" for name in FAMILIES.values()}
    decoders |= {"Qwen3VLForConditionalGeneration", "KimiK25ForConditionalGeneration"}  # in test_wrappers.py
    routes = models.registered_routes()
    # A family's other names share its route.
    assert set(routes.values()) == {routes[name] for name in decoders | encoders}


@pytest.mark.parametrize("package", PACKAGES)
def test_every_target_is_reachable_and_no_family_imports_another(package):
    classes = {node.name for node in nodes_of(SOURCE / package / "modeling.py", ast.ClassDef)}
    returns = nodes_of(SOURCE / package / "routing.py", ast.Return)
    returned = {node.id for each in returns for node in ast.walk(each) if isinstance(node, ast.Name)}
    calls = nodes_of(SOURCE / package / "modeling.py", ast.Call)
    parts = {call.func.id for call in calls if isinstance(call.func, ast.Name)}
    assert {name for name in classes - parts if not name.endswith("Layer")} == classes & returned != set()
    for path in (SOURCE / package).glob("*.py"):
        imported = {
            node.module.split(".")[2]
            for node in nodes_of(path, ast.ImportFrom)
            if node.module.startswith("tailrace.models.")
        }
        assert imported.intersection(PACKAGES) <= {package}


def test_resolving_one_architecture_imports_no_others_model():
    program = """
import sys
from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models import registered_routes, resolve_target
for name, route in registered_routes().items():
    resolve_target(ModelConfig({"architectures": [name], "num_labels": 1}), LlmArgs(model="m"))
    loaded = [each for each in sys.modules if each.endswith(".modeling")]
    assert loaded == [route.__module__.replace("routing", "modeling")], (name, loaded)
    del sys.modules[loaded[0]]
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_op_has_a_reference_and_a_test_on_the_cpu():
    assert [op for op in OPS if not hasattr(ReferenceOps, op)] == []
    assert set(OPS) - calls_in("ops") == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_route_claims_the_gpu_only_for_ops_that_are_tested_there(tmp_path, family):
    checkpoint = Checkpoint.open(str(save_toy(tmp_path, family)))
    config, args = checkpoint.config, LlmArgs(model="toy")
    model = models.resolve_target(config, args)(config, Weights(checkpoint.tensors(), CpuStore(CpuDevice(1))))
    tracer = Tracer()
    model.logits(tracer, model.forward(tracer, model.embed(tracer)))
    is_covered = {node.op for node in tracer.nodes} <= calls_in("cuda")
    try:
        is_claimed = bool(models.resolve_target(config, args, (9, 0)))
    except TailraceError:
        is_claimed = False
    assert is_claimed == is_covered
