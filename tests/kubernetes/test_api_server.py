"""The manifests, applied to a real API server. It has no nodes or controllers, so no pod runs."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme
import yaml

from tests.support.processes import run
from tests.support.server import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
STRICT = ("--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    assert not run("ip", "route").stdout, "run this with `make test-kubernetes`"
    folder, authority = tmp_path_factory.mktemp("cluster"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
    (folder / "tokens").write_text("a-token,admin,1,system:masters\n")
    api_server = """
        kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --token-auth-file tokens
        --advertise-address 192.0.2.1 --service-cluster-ip-range 10.0.0.0/24 --authorization-mode RBAC
        --tls-cert-file own.pem --tls-private-key-file own.pem --service-account-issuer https://127.0.0.1
        --service-account-key-file own.pem --service-account-signing-key-file own.pem
    """
    connection = ["--server=https://127.0.0.1:6443", "--token=a-token", f"--cache-dir={folder / 'cache'}"]

    def kubectl(*arguments, **options):
        trust = [f"--certificate-authority={folder / 'ca.pem'}", "--kubeconfig=/dev/null"]
        return run("kubectl", *connection, *trust, *arguments, **options)

    with ExitStack() as stack, (folder / "log").open("w") as log:
        for command in ("etcd --listen-peer-urls http://127.0.0.1:2380", api_server):
            process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stderr=log))
            stack.callback(process.kill)
        wait_until(lambda: process.poll() is not None or not kubectl("get", "--raw", "/readyz").returncode)
        assert process.poll() is None, (folder / "log").read_text()
        yield kubectl


def succeeds(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("overlay", ["cpu", "gpu", "tensor-parallel"])
def test_an_overlay_applies_twice_under_the_restricted_pod_security_standard(kubectl, overlay):
    succeeds(kubectl("create", "namespace", overlay))
    succeeds(kubectl("label", "namespace", overlay, "pod-security.kubernetes.io/warn=restricted"))
    for _ in range(2):
        assert succeeds(kubectl("apply", "-n", overlay, *STRICT, "-k", DEPLOY / overlay)).count("\n") == 5
    root = {"spec": {"template": {"spec": {"securityContext": {"runAsNonRoot": False}}}}}
    refused = kubectl("patch", "-n", overlay, "deployment/tokenwire", STRICT[1], "-p", json.dumps(root))
    assert (refused.returncode, "PodSecurity" in refused.stderr) == (1, True)


def test_the_pods_and_the_service_of_the_kuberay_example_are_valid(kubectl):
    spec = yaml.safe_load((DEPLOY / "kuberay/service.yaml").read_text())["spec"]
    groups = [spec["rayClusterConfig"]["headGroupSpec"], *spec["rayClusterConfig"]["workerGroupSpecs"]]
    objects = [
        {"kind": "PodTemplate", "metadata": {"name": f"pod{n}"}, "template": group["template"]}
        for n, group in enumerate(groups)
    ]
    for each in (*objects, {"kind": "Service", **spec["serveService"]}):
        succeeds(kubectl("apply", *STRICT, "-f", "-", input=json.dumps({"apiVersion": "v1", **each})))
