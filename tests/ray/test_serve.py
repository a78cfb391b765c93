"""`deployment` behind Ray Serve's proxies: gRPC and HTTP, keys, cancellation, affinity and scaling."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

import tokenwire
import tokenwire.ray
from benchmarks.ray_cluster.nodes import HEAD, wait_for
from tests.http.clients import CHAT, COMPLETIONS, call, send
from tests.support.models.checkpoints import save_random
from tests.support.server import PATIENCE

KEY = "a-key"
HEADERS = {"authorization": f"Bearer {KEY}"}
HTTP = SimpleNamespace(http_address="127.0.0.1:8000")
ENDLESS = {"max_new_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=2**16)
    return folder


@contextmanager
def deployed(model, tmp_path, **settings):
    (tmp_path / "keys").write_text(f"{KEY}\nanother-key")
    grpc_options = {"port": 9000, "grpc_servicer_functions": tokenwire.ray.GRPC_SERVICERS}
    serve.start(proxy_location="HeadOnly", grpc_options=grpc_options)
    try:
        serve.run(tokenwire.ray.deployment(model, api_key_file=tmp_path / "keys", **settings))
        with tokenwire.Client("127.0.0.1:9000", api_key=KEY, timeout=PATIENCE) as client:
            yield client
    finally:
        serve.shutdown()


def replicas():
    """The running ones, as Ray's controller describes them."""
    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    details = ray.get(controller.get_serve_instance_details.remote())
    found = details["applications"]["default"]["deployments"]["Replica"]["replicas"]
    return [replica for replica in found if replica["state"] == "RUNNING"]


def running_requests():
    lines = call(HTTP, "/metrics", headers=HEADERS).text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("tokenwire_requests_running "))


def test_calls_errors_and_cancellation_pass_through(nodes, model, tmp_path):
    with tokenwire.serve(model) as direct:
        expected = direct.generate("Hi", max_new_tokens=20, top_logprobs=2)
    with deployed(model, tmp_path) as client:
        assert client.generate("Hi", max_new_tokens=20, top_logprobs=2).logprobs == expected.logprobs
        assert "".join(chunk.text for chunk in client.stream("Hi", max_new_tokens=20)) == expected.text
        events = call(HTTP, COMPLETIONS, {"prompt": "Hi", "max_tokens": 20, "stream": True}, HEADERS).events
        assert "".join(event["choices"][0]["text"] for event in events[:-1]) == expected.text
        assert client.health()

        for ask in (client.generate, lambda *given, **options: [*client.stream(*given, **options)]):
            with pytest.raises(tokenwire.InvalidRequestError) as refusal:
                ask("Hi", top_p=7)
            assert refusal.value.field == "sampling.top_p"
        with tokenwire.Client("127.0.0.1:9000") as stranger, pytest.raises(tokenwire.UnauthenticatedError):
            stranger.generate("Hi")
        assert call(HTTP, COMPLETIONS, {"prompt": "Hi"}).status == 401
        assert call(HTTP, COMPLETIONS, {"prompt": "x" * 2**24}, HEADERS).status == 413

        prompt = "A secret that fills several blocks of the cache. " * 2
        with tokenwire.Client("127.0.0.1:9000", api_key="another-key") as other:
            usages = [
                each.generate(prompt, max_new_tokens=1).summary.usage for each in (client, client, other)
            ]
        assert [bool(usage.cached_prompt_tokens) for usage in usages] == [False, True, False]

        stream = client.stream("Hi", **ENDLESS)
        next(stream)
        connection = send(
            HTTP, COMPLETIONS, {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True}, HEADERS
        )
        wait_for(lambda: running_requests() == 2)
        stream.close()
        connection.close()
        wait_for(lambda: running_requests() == 0)
        assert call(HTTP, "/metrics", headers=HEADERS).text.count('status="CANCELLED"') >= 2


def test_a_chat_and_an_adapter_stay_on_the_replica_that_has_them_cached(nodes, fine_tunes, tmp_path):
    settings = {"adapter": {"tuned": fine_tunes["lora"].folder}, "autoscaling": {"min_replicas": 2}}
    with nodes.second_node(), deployed(fine_tunes["llama"].folder, tmp_path, **settings) as client:
        for number in range(12):
            chat = [{"role": "user", "content": f"{number} is the number of this chat."}]
            later = [*chat, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
            client.generate(messages=chat, max_new_tokens=1)
            assert client.generate(messages=later, max_new_tokens=1).summary.usage.cached_prompt_tokens
            for messages in (chat, later):
                body = {"messages": messages, "max_tokens": 1, "cache_salt": "http"}
                usage = call(HTTP, CHAT, body, HEADERS).json["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"]
            for _ in range(2):
                reply = client.generate(f"{number} starts a raw prompt.", adapter="tuned", max_new_tokens=1)
            assert reply.summary.usage.cached_prompt_tokens


@pytest.mark.timeout(900)
def test_under_steady_calls_it_scales_up_and_replaces_a_killed_replica(nodes, model, tmp_path):
    callers, done, failures, stop = 6, [], [], threading.Event()

    def keep_calling():
        while not stop.is_set():
            began = time.monotonic()
            try:
                done.append(client.generate("Hi", max_new_tokens=1500, ignore_eos=True).token_ids)
            except tokenwire.TokenwireError as error:
                failures.append((began, error))

    def wait_for_more_calls():
        goal = len(done) + 4 * callers
        wait_for(lambda: len(done) >= goal)

    scaling = {"max_replicas": 2, "upscale_delay_s": 1, "look_back_period_s": 11}
    with (
        nodes.second_node(),
        deployed(model, tmp_path, max_running=2, autoscaling=scaling) as client,
        ThreadPoolExecutor(callers) as pool,
    ):
        try:
            assert len(replicas()) == 1
            running = [pool.submit(keep_calling) for _ in range(callers)]
            wait_for(lambda: len(replicas()) == 2)
            wait_for_more_calls()
            assert not failures
            (victim,) = (replica for replica in replicas() if replica["node_ip"] != HEAD)
            ray.kill(ray.get_actor(victim["actor_name"], namespace="serve"))
            killed = time.monotonic()
            wait_for(lambda: len({each["replica_id"] for each in replicas()} - {victim["replica_id"]}) == 2)
            wait_for_more_calls()
        finally:
            stop.set()
        assert [each.result() for each in running] == [None] * callers
    assert len(set(done)) == 1
    assert len(failures) <= 4  # what a replica holds
    assert all(began < killed and error.code == "UNAVAILABLE" for began, error in failures)


def test_the_kuberay_example_is_a_serve_config_of_ours():
    example = yaml.safe_load((Path(__file__).parents[2] / "deploy/kuberay/service.yaml").read_text())
    config = ServeDeploySchema(**yaml.safe_load(example["spec"]["serveConfigV2"]))
    (application,) = config.applications
    assert config.grpc_options.grpc_servicer_functions == tokenwire.ray.GRPC_SERVICERS
    assert application.import_path == "tokenwire.ray:application"
    assert isinstance(tokenwire.ray.application(application.args), serve.Application)
