"""The files in deploy/, against each other and against a real server that has their arguments."""

import json
import re
import signal
import tomllib
from typing import NamedTuple

import pytest
import yaml

from tests.support.server import COMPLETIONS, ROOT, Server, wait_until

# After the grace, the server waits for the last step and the last writes.
STOPPING_SECONDS = 5


def read(name):
    return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))


DEPLOYMENT, SERVICE = read("kubernetes.yaml")
(RUNTIME,), (INFERENCE_SERVICE,) = read("serving-runtime.yaml"), read("inference-service.yaml")
POD, PREDICTOR = DEPLOYMENT["spec"]["template"], INFERENCE_SERVICE["spec"]["predictor"]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


class Workload(NamedTuple):
    container: dict
    termination_grace: int

    @property
    def flags(self):
        command, _model, *flags = self.container["args"]
        assert command == "serve"
        name = INFERENCE_SERVICE["metadata"]["name"]
        return dict(flag.replace("{{.Name}}", name).split("=") for flag in flags)

    def port(self, name_or_number):
        (port,) = (
            each["containerPort"] for each in self.container["ports"] if name_or_number in each.values()
        )
        return str(port)

    def start(self, model, *more):
        """On the mocker and on loopback, with the key as a Secret made from a file has it."""
        flags = {name: 0 if name.endswith("port") else value for name, value in self.flags.items()}
        flags |= {"--host": "127.0.0.1", "--backend": "mocker"}
        arguments = [f"{name}={value}" for name, value in flags.items()]
        env = {each["name"]: "secret\n" for each in self.container["env"]}
        return Server(model, *arguments, *more, api_key="secret", env=env, ready=False)

    def passing_probes(self, server):
        paths = {probe: self.container[probe]["httpGet"]["path"] for probe in PROBES}
        return {
            probe for probe, path in paths.items() if server.request("GET", path, headers={}).status == 200
        }


KUBERNETES = Workload(*POD["spec"]["containers"], POD["spec"]["terminationGracePeriodSeconds"])
KSERVE = Workload(*RUNTIME["spec"]["containers"], PREDICTOR["terminationGracePeriodSeconds"])
PROBES = "startupProbe", "livenessProbe", "readinessProbe"

each_workload = pytest.mark.parametrize("workload", [KUBERNETES, KSERVE], ids=["kubernetes", "kserve"])


@each_workload
def test_probes_reach_the_port_and_the_grace_covers_the_drain(workload):
    assert workload.flags["--host"] == "0.0.0.0"
    ports = {workload.port(workload.container[probe]["httpGet"]["port"]) for probe in PROBES}
    assert ports == {workload.flags["--port"]}
    hooks = workload.container.get("lifecycle")
    pause = int(hooks["preStop"]["exec"]["command"][1]) if hooks else 0
    assert workload.termination_grace >= pause + float(workload.flags["--shutdown_grace"]) + STOPPING_SECONDS


@each_workload
def test_a_loading_server_is_started_and_live_but_not_ready(workload, smol):
    with workload.start(smol, "--set=mocker_config.startup_seconds=1000") as server:
        assert workload.passing_probes(server) == {"startupProbe", "livenessProbe"}


@each_workload
def test_a_server_becomes_ready_and_stays_live_while_it_drains(workload, smol):
    with workload.start(smol) as server:
        wait_until(lambda: workload.passing_probes(server) == set(PROBES))
        assert server.reply(COMPLETIONS, model=workload.flags.get("--served_model_name", str(smol)))[
            "choices"
        ]

        assert server.request("GET", "/v1/models", headers={}).status == 401

        open_request = server.begin_post(COMPLETIONS, max_tokens=8000)
        server.wait_for_metrics(requests_running=1)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: workload.passing_probes(server) == {"startupProbe", "livenessProbe"})
        open_request.close()
        assert server.process.wait() == 0


@each_workload
def test_the_key_comes_from_a_secret_that_must_exist(workload):
    (key,) = (each for each in workload.container["env"] if each["name"] == "TAILRACE_API_KEY")
    assert key["valueFrom"] == {"secretKeyRef": {"name": "tailrace", "key": "api-key"}}


def test_the_service_leads_to_the_pods_ports():
    assert (
        SERVICE["spec"]["selector"]
        == DEPLOYMENT["spec"]["selector"]["matchLabels"]
        == POD["metadata"]["labels"]
    )
    targets = [KUBERNETES.port(each["targetPort"]) for each in SERVICE["spec"]["ports"]]
    assert targets == [KUBERNETES.flags["--port"], KUBERNETES.flags["--grpc_port"]]


def test_the_example_asks_for_what_the_runtime_offers():
    model, offer = PREDICTOR["model"], RUNTIME["spec"]
    assert model["runtime"] == RUNTIME["metadata"]["name"]
    assert model["protocolVersion"] in offer["protocolVersions"]
    assert model["modelFormat"]["name"] in [each["name"] for each in offer["supportedModelFormats"]]


def test_the_image_gets_what_the_wheel_needs_and_runs_the_command_as_the_pods_user():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE)
    copied = {path for line in lines for path in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert copied >= {project["readme"], *project["license-files"]}
    assert all((ROOT / path).exists() for path in copied)
    assert json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1]) == list(project["scripts"])
    users = re.findall(r"^USER (\d+)", DOCKERFILE, re.MULTILINE)
    assert int(users[0]) == int(users[-1]) == POD["spec"]["securityContext"]["runAsUser"]
