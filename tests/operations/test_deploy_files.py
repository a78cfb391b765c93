"""The manifests and the Dockerfile, against the schemas and against the server's own settings."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import kubernetes_validate
import pytest
import yaml

import tokenwire
from scripts.image.dockerfile import is_ignored, read_stages
from tests.http.clients import call
from tests.support.metrics import fetch
from tests.support.processes import BIN, ServerProcess, needs, reserved_ports, run
from tests.support.server import Server, wait_until
from tokenwire_server.config.reading import read_config
from tokenwire_server.runners.cpu import build
from tokenwire_server.serving.telemetry.metrics import Metrics, State

ROOT = Path(__file__).parents[2]
IMAGE = read_stages((ROOT / "Dockerfile").read_text())["cpu"]


def rendered(overlay):
    result = run("kubectl", "kustomize", ROOT / "deploy" / overlay)
    assert (result.returncode, result.stderr) == (0, "")
    return {resource["kind"]: resource for resource in yaml.safe_load_all(result.stdout)}


@needs("kubectl")
@pytest.mark.parametrize("overlay", ["cpu", "gpu", "tensor-parallel"])
def test_the_manifests_fit_the_kubernetes_schemas(overlay):
    resources = rendered(overlay)
    assert len(resources) == 5
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.34", strict=True)
    resources["Deployment"]["spec"]["template"]["spec"]["enableServiceLink"] = False
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resources["Deployment"], "1.34", strict=True)


@needs("kubectl")
@pytest.mark.parametrize("overlay", ["cpu", "gpu", "tensor-parallel"])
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


@needs("kubectl")
@pytest.mark.parametrize("overlay", ["cpu", "gpu", "tensor-parallel"])
def test_a_pod_outlasts_a_busy_node_and_never_blocks_its_drain(overlay):
    resources = rendered(overlay)
    (container,) = resources["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert all(
        container[f"{kind}Probe"]["timeoutSeconds"] > 1 for kind in ("startup", "readiness", "liveness")
    )
    assert "ephemeral-storage" in container["resources"]["requests"]
    assert resources["PodDisruptionBudget"]["spec"]["unhealthyPodEvictionPolicy"] == "AlwaysAllow"


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_listeners_of_the_image_and_the_manifests_answer_on_ipv4_and_ipv6(checkpoints):
    mounted = tomllib.loads((ROOT / "deploy/base/tokenwire.toml").read_text())
    flags = []
    for name in ("listen", "health_listen", "http_listen"):
        assert IMAGE.settings.variables[f"TOKENWIRE_{name.upper()}"] == mounted[name]
        flags += [f"--{name.replace('_', '-')}", re.sub(r"\d+$", "0", mounted[name])]
    with Server(checkpoints["scripted"], *flags, "--allow-anonymous") as server:
        for host in ("127.0.0.1", "[::1]"):
            addresses = (server.address, server.health_address, server.http_address)
            *grpc_addresses, http_address = (f"{host}:{address.rpartition(':')[2]}" for address in addresses)
            for address in grpc_addresses:
                with tokenwire.Client(address) as client:
                    wait_until(client.health)
            assert fetch(http_address, "/health") == "SERVING\n"


def test_the_image_check_refuses_a_line_that_it_would_not_follow_as_docker_does():
    for line in ("ARG VERSION=1", "COPY --chown=10001 a b", "RUN --mount=type=cache,target=/a true"):
        with pytest.raises(ValueError, match="cannot follow"):
            read_stages(f"FROM debian AS only\n{line}")


def test_the_build_context_holds_the_source_and_nothing_else():
    rules = (ROOT / ".dockerignore").read_text()
    paths = [".venv/bin/python", "server/a/__pycache__/b.pyc", "server/a/b.py", "scripts/install_torch"]
    assert [is_ignored(path, rules) for path in paths] == [True, True, False, False]


def without_ipv6(folder):
    """Variables under which a process has no IPv6 sockets, as on a kernel booted with ipv6.disable=1."""
    source = """
    #include <errno.h>
    #include <sys/socket.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int socket(int family, int type, int protocol) noexcept {
        return family == AF_INET6 ? (errno = EAFNOSUPPORT, -1) : syscall(SYS_socket, family, type, protocol);
    }
    """
    library = folder / "no_ipv6.so"
    assert run("c++", "-shared", "-fPIC", "-xc++", "-", "-o", library, input=source).returncode == 0
    return {"LD_PRELOAD": library}


@pytest.fixture
def port():
    with reserved_ports(1) as (reserved,):
        yield reserved


def test_with_the_images_settings_no_compiler_and_no_ipv6_a_mounted_model_is_served(
    checkpoints, tmp_path, port
):
    repository = shutil.copytree(checkpoints["scripted"], tmp_path / "repository")
    shutil.copy(ROOT / "examples/qlora-completion.toml", repository / "tokenwire.toml")
    dockerfile = (ROOT / "Dockerfile").read_text().partition(" AS runtime")[2]
    dockerfile = re.sub(r":(8000|50051)", ":0", dockerfile).replace(":50052", f":{port}")
    variables = dict(re.findall(r"(TOKENWIRE_\w+)=(\S+)", dockerfile))
    assert variables["TOKENWIRE_REPOSITORY"] == "/repository"
    built = build.library_path(build.best_flags())
    variables |= {"TOKENWIRE_REPOSITORY": repository, "TOKENWIRE_KERNEL_CACHE": built.parent}
    variables |= {"TOKENWIRE_RUNNER": "native", "PATH": tmp_path, "CXX": "", **without_ipv6(tmp_path)}
    program, *arguments = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", dockerfile)[1])
    assert run(BIN / program, *arguments).returncode == 1

    server = ServerProcess(None, tmp_path / "log")
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    closed = run(BIN / "tokenwire-server", env=environment)
    assert (closed.returncode, "--allow-anonymous" in closed.stderr) == (1, True)
    environment["TOKENWIRE_ALLOW_ANONYMOUS"] = "true"
    with server.log_path.open("w") as log:  # with no argument at all, as a platform starts it
        server.process = subprocess.Popen([BIN / "tokenwire-server"], stderr=log, env=environment)
    try:
        wait_until(lambda: "ready after" in server.log or server.process.poll() is not None)
        assert run(BIN / program, *arguments).returncode == 0, server.log
        http = SimpleNamespace(http_address=server.http_address.replace("0.0.0.0", "127.0.0.1"))
        assert http.http_address != server.http_address
        assert call(http, "/health").status == 200
        assert run(*shlex.split(re.search(r"Try: (.*)", server.log)[1])).returncode == 0
        reply = call(http, "/", {"inputs": "go 2", "parameters": {"do_sample": False}})
        assert reply.json == {"generated_text": "go 2สวัสดีครับ"}
    finally:
        server.process.kill()
        server.process.wait()
