"""Real replicas that are told to stop while under load."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest

import tokenwire
from tests.support.metrics import scrape
from tests.support.models.checkpoints import save_random
from tests.support.processes import needs, reserved_ports, server_process
from tests.support.server import PATIENCE, wait_until
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc

DEPLOY = Path(__file__).parents[2] / "deploy"
SAMPLING = {"max_new_tokens": 40, "ignore_eos": True, "temperature": 0}


@contextmanager
def calling(*calls):
    """Repeats each call on a thread of its own. Gives the replies, and raises any failure at the end."""
    replies, done = [], threading.Event()

    def repeat(call):
        while not done.wait(0.02):
            replies.append(call())

    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(repeat, call) for call in calls]
        try:
            yield replies
        finally:
            done.set()
            for future in futures:
                future.result()


@contextmanager
def haproxy(port, replicas):
    variables = {"PROXY_LISTEN": f"127.0.0.1:{port}"}
    for name, (grpc_port, http_port) in zip(("FIRST", "SECOND"), replicas, strict=True):
        variables |= {f"{name}_GRPC": f"127.0.0.1:{grpc_port}", f"{name}_HTTP_PORT": str(http_port)}
    policy = [("grpc.service_config", (DEPLOY / "retry-policy.json").read_text())]
    with subprocess.Popen(
        ["haproxy", "-db", "-f", DEPLOY / "haproxy.cfg"], env=os.environ | variables
    ) as proxy:
        try:
            with grpc.insecure_channel(variables["PROXY_LISTEN"], policy) as channel:
                grpc.channel_ready_future(channel).result(PATIENCE)
                yield inference_pb2_grpc.InferenceServiceStub(channel)
        finally:
            proxy.kill()


@needs("haproxy")
def test_replicas_restart_in_turn_and_no_call_fails_with_our_client_or_behind_a_proxy(checkpoints):
    with ExitStack() as stack:
        proxy_port, *ports = stack.enter_context(reserved_ports(5))
        replicas = [ports[:2], ports[2:]]

        def start(grpc_port, http_port):
            flags = ["--listen", f"127.0.0.1:{grpc_port}", "--http-listen", f"127.0.0.1:{http_port}"]
            flags += ["--drain-delay-seconds", 2, "--threads", 1, "--device", "cpu"]
            return stack.enter_context(server_process(checkpoints["llama"], *flags))

        def wait_for_both_loads(server):
            wait_until(lambda: all(f'"{source}"' in server.log for source in ("balanced", "proxied")))

        servers = [start(*replica) for replica in replicas]
        stub = stack.enter_context(haproxy(proxy_port, replicas))
        client = stack.enter_context(tokenwire.Client(",".join(s.address for s in servers), timeout=PATIENCE))
        request = pb.GenerateRequest(prompt="a", sampling=SAMPLING, request_id="proxied")
        options = SAMPLING | {"request_id": "balanced"}
        with calling(
            lambda: list(client.generate("a", **options).token_ids),
            lambda: [token for chunk in client.stream("a", **options) for token in chunk.token_ids],
            lambda: list(stub.Generate(request, timeout=PATIENCE).token_ids),
            lambda: [
                token for part in stub.GenerateStream(request, timeout=PATIENCE) for token in part.token_ids
            ],
        ) as replies:
            for server in servers:
                wait_for_both_loads(server)
            for server, replica in zip(servers, replicas, strict=True):
                server.process.send_signal(signal.SIGTERM)
                assert server.process.wait(PATIENCE) == 0
                wait_for_both_loads(start(*replica))
    assert len(replies[0]) == 40
    assert all(reply == replies[0] for reply in replies)


def test_sigterm_under_load_answers_probes_ends_streams_that_outlast_the_drain_and_exits_with_0(tmp_path):
    flags = ["--drain-seconds", 5, "--http-listen", "127.0.0.1:0", "--device", "cpu"]
    save_random(tmp_path, "llama", max_position_embeddings=2**17)
    with server_process(tmp_path, *flags) as server, tokenwire.Client(server.address) as client:
        endless = [client.stream("a", ignore_eos=True, max_new_tokens=2**17) for _ in range(2)]
        for stream in endless:
            next(stream)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not client.health())
        assert client.health("liveness")
        assert scrape(server.http_address)["tokenwire_ready"] == 0
        with pytest.raises(tokenwire.UnavailableError, match="shutting down"):
            client.generate("a")

        def read(stream):
            with pytest.raises(tokenwire.UnavailableError, match="before the reply was finished"):
                list(stream)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(read, endless))
        assert server.process.wait(PATIENCE) == 0
        statuses = [json.loads(line)["status"] for line in server.log.splitlines() if line.startswith("{")]
        assert statuses == ["UNAVAILABLE"] * 3
        assert "Traceback" not in server.log
