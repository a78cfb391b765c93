"""The manifests and the Dockerfile, against the schemas and against the server's own settings."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.http.clients import call
from tests.support.processes import BIN, ServerProcess, free_ports, needs, run
from tests.support.server import wait_until
from tokenwire_server.config.reading import read_config
from tokenwire_server.runners.cpu import build
from tokenwire_server.serving.metrics import Metrics, State

ROOT = Path(__file__).parents[2]


def rendered(overlay):
    result = run("kubectl", "kustomize", ROOT / "deploy" / overlay)
    assert (result.returncode, result.stderr) == (0, "")
    return {resource["kind"]: resource for resource in yaml.safe_load_all(result.stdout)}


@needs("kubectl")
@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_the_manifests_fit_the_kubernetes_schemas(overlay):
    resources = rendered(overlay)
    assert len(resources) == 5
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.34", strict=True)
    resources["Deployment"]["spec"]["template"]["spec"]["enableServiceLink"] = False
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resources["Deployment"], "1.34", strict=True)


@needs("kubectl")
@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_the_manifests_agree_with_the_config_that_they_mount(overlay, tmp_path):
    resources = rendered(overlay)
    template = resources["Deployment"]["spec"]["template"]
    pod = template["spec"]
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    ((name, text),) = resources["ConfigMap"]["data"].items()
    assert container["args"] == ["--config", f"{mounts['config']}/{name}"]
    (tmp_path / name).write_text(text.replace(mounts["keys"], str(tmp_path)))
    (tmp_path / "api-keys").write_text("a-key")
    variables = {entry["name"]: entry["value"] for entry in container.get("env", [])}
    config = read_config(["--config", str(tmp_path / name)], variables)

    listens = {"grpc": config.listen, "health": config.health_listen, "http": config.http_listen}
    ports = {name: int(address.rpartition(":")[2]) for name, address in listens.items()}
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == ports
    assert all(port["port"] == ports[port["name"]] for port in resources["Service"]["spec"]["ports"])
    assert resources["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    assert {container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")} == {
        ports["health"]
    }
    assert pod["terminationGracePeriodSeconds"] > config.drain_delay_seconds + config.drain_seconds + 5
    (metric,) = resources["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] in {family.name for family in Metrics(config, State).collect()}


def test_with_the_images_settings_and_no_compiler_a_mounted_model_is_served(checkpoints, tmp_path):
    repository = shutil.copytree(checkpoints["scripted"], tmp_path / "repository")
    shutil.copy(ROOT / "examples/qlora-completion.toml", repository / "tokenwire.toml")
    dockerfile = (ROOT / "Dockerfile").read_text().partition(" AS runtime")[2].replace("0.0.0.0", "127.0.0.1")
    dockerfile = re.sub(r":(8000|50051)", ":0", dockerfile).replace(":50052", f":{free_ports(1)[0]}")
    variables = dict(re.findall(r"(TOKENWIRE_\w+)=(\S+)", dockerfile))
    assert variables["TOKENWIRE_REPOSITORY"] == "/repository"
    built = build.library_path(build.INSTRUCTION_SETS[build.runnable_instruction_sets()[0]])
    variables |= {"TOKENWIRE_REPOSITORY": repository, "TOKENWIRE_KERNEL_CACHE": built.parent}
    variables |= {"TOKENWIRE_RUNNER": "native", "PATH": tmp_path, "CXX": ""}
    program, *arguments = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", dockerfile)[1])
    assert run(BIN / program, *arguments).returncode == 1

    server = ServerProcess(None, tmp_path / "log")
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with server.log_path.open("w") as log:  # with no argument at all, as a platform starts it
        server.process = subprocess.Popen([BIN / "tokenwire-server"], stderr=log, env=environment)
    try:
        wait_until(lambda: "ready after" in server.log or server.process.poll() is not None)
        assert run(BIN / program, *arguments).returncode == 0, server.log
        assert call(server, "/health").status == 200
        reply = call(server, "/", {"inputs": "go 2", "parameters": {"do_sample": False}})
        assert reply.json == {"generated_text": "go 2สวัสดีครับ"}
    finally:
        server.process.kill()
        server.process.wait()
