"""Metrics, the request log and spans."""

import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.error import HTTPError

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.semconv.attributes import error_attributes, http_attributes, rpc_attributes
from prometheus_client.parser import text_string_to_metric_families

import tokenwire
from tests.support.metrics import fetch, scrape
from tests.support.processes import needs, run
from tests.support.server import PATIENCE, Server, wait_until
from tokenwire.v1 import adapters_pb2
from tokenwire.v1 import inference_pb2 as pb

HTTP = ["--http-listen", "127.0.0.1:0"]
PROMPT = "a private prompt that is longer than two blocks"
FIVE = {"max_new_tokens": 5, "ignore_eos": True}


@pytest.fixture
def server(fine_tunes):
    adapter = f"--adapter=shop={fine_tunes['lora'].folder}"
    capacity = ["--max-running", 1, "--kv-cache-bytes", "128KiB", "--speculation", "off"]
    with Server(fine_tunes["llama"].folder, *HTTP, "--vllm-metrics", adapter, *capacity) as started:
        yield started


def test_counters_add_up_and_no_label_comes_from_a_caller(server):
    for adapter in ("", "", "shop"):
        server.client.generate(PROMPT, adapter=adapter, **FIVE)
    for options in ({"adapter": 'typo"}\n'}, {"top_p": 2}):
        with pytest.raises(tokenwire.TokenwireError):
            list(server.client.stream(PROMPT, **options))
    expected = {
        "tokenwire_requests_total Generate OK": 3,
        "tokenwire_requests_total GenerateStream NOT_FOUND": 1,
        "tokenwire_requests_total GenerateStream INVALID_ARGUMENT": 1,
        "tokenwire_replies_total max_tokens": 3,
        "tokenwire_prompt_tokens_total": 3 * 48,
        "tokenwire_cached_prompt_tokens_total": 32,
        "tokenwire_generated_tokens_total": 15,
        "tokenwire_first_token_seconds_count": 3,
        "tokenwire_between_tokens_seconds_count": 12,
        "tokenwire_queue_seconds_count": 3,
        "tokenwire_reply_seconds_count": 3,
        "tokenwire_adapter_requests_total shop": 1,
        "tokenwire_adapters": 1,
        "tokenwire_preemptions_total": 0,
        "tokenwire_ready": 1,
    }
    samples = scrape(server.http_address)
    assert {name: samples[name] for name in expected} == expected
    assert "typo" not in fetch(server.http_address, "/metrics")


def test_gauges_follow_the_load_under_both_names(server):
    model = server.client.info().model

    def gauges():
        samples = scrape(server.http_address)
        ours = [
            samples[f"tokenwire_{n}"]
            for n in ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
        ]
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        assert [samples[f"vllm:{name} {model}"] for name in names] == ours
        return ours

    with server.steps(hold_at=1) as steps:
        streams = [server.client.stream(PROMPT, **FIVE) for _ in range(3)]
        wait_until(lambda: steps.submitted == 3 and steps.held.is_set())
        # A block's size follows the instruction set, and so does their number.
        wait_until(lambda: gauges() == [1, 2, pytest.approx(3 / server.backend.scheduler.cache.pool.size)])
        streams.pop().close()
        wait_until(lambda: server.open_calls == 2)
        steps.released.set()
        assert all(map(list, streams))
    server.settle()
    wait_until(lambda: gauges() == [0, 0, 0])
    assert scrape(server.http_address)["tokenwire_requests_total GenerateStream CANCELLED"] == 1


def test_a_gateway_finds_the_models_name_and_its_adapters(fine_tunes):
    adapters = [f"--adapter={name}={fine_tunes['lora'].folder}" for name in ("shop", "legal")]
    names = ["--model-name", "support", "--model-name", "old-name"]
    with Server(fine_tunes["llama"].folder, *HTTP, "--vllm-metrics", *names, *adapters) as server:
        before = time.time()
        families = text_string_to_metric_families(fetch(server.http_address, "/metrics"))
    samples = {family.name: family.samples for family in families if family.name.startswith("vllm:")}
    (info,) = samples.pop("vllm:lora_requests_info")
    assert info.labels == {
        "running_lora_adapters": "legal,shop",
        "waiting_lora_adapters": "",
        "max_lora": "2",
    }
    assert before <= info.value <= time.time()
    assert [sample.labels for (sample,) in samples.values()] == [{"model_name": "support"}] * 3


@needs("promtool")
def test_promtool_accepts_the_metrics(server, checkpoints):
    with Server(checkpoints["llama"], *HTTP) as plain:
        plain.client.generate(PROMPT, **FIVE)
        result = run("promtool", "check", "metrics", input=fetch(plain.http_address, "/metrics"))
    assert (result.returncode, result.stderr) == (0, "")
    # Its style rules object to the colon in vLLM's names, and to nothing else.
    remarks = run(
        "promtool", "check", "metrics", input=fetch(server.http_address, "/metrics")
    ).stderr.splitlines()
    assert [(line[:5], line[-3:]) for line in remarks] == [("vllm:", "':'")] * 4


def test_http_health_follows_readiness(checkpoints):
    with Server(checkpoints["llama"], *HTTP) as server, server.steps(hold_at=1) as steps:
        assert fetch(server.http_address, "/health") == "SERVING\n"
        stream = server.client.stream(PROMPT, **FIVE)
        steps.wait_until_held()
        server.begin_stop()
        wait_until(lambda: not server.client.health())
        with pytest.raises(HTTPError, match="503"):
            fetch(server.http_address, "/health")
        stream.close()


def test_each_call_is_one_line_of_json_without_its_text(server, caplog, monkeypatch):
    monkeypatch.setattr("tokenwire_server.transport.grpc.grpc_call._SLACK_SECONDS", 2)  # for a slow send
    caplog.set_level(logging.INFO, "tokenwire_server.requests")
    server.client.generate(PROMPT, request_id='mine"\n\x1b[2J', adapter="shop", **FIVE)
    with pytest.raises(tokenwire.InvalidRequestError):
        server.client.generate(PROMPT, request_id="x" * 5000)
    with server.steps(hold_at=1), pytest.raises(tokenwire.DeadlineExceededError):
        server.client.generate(PROMPT, timeout=1)
    wait_until(lambda: len(caplog.messages) == 3)
    assert all(line.isprintable() and "private" not in line for line in caplog.messages)
    answered, refused, late = map(json.loads, caplog.messages)
    known = {"request_id": 'mine"\n\x1b[2J', "status": "OK", "adapter": "shop", "finish_reason": "max_tokens"}
    assert answered.items() >= (known | {"prompt_tokens": 48, "completion_tokens": 5}).items()
    assert answered["queue_seconds"] <= answered["first_token_seconds"] <= answered["seconds"]
    assert (refused["invalid_field"], len(refused["request_id"])) == ("request_id", 256)
    assert late["status"] == "DEADLINE_EXCEEDED"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [
            s for group in request.resource_spans for scope in group.scope_spans for s in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr("tokenwire_server.serving.telemetry.tracing._EXPORT_SECONDS", PATIENCE)
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    collector.endpoint = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    yield collector
    listener.stop(None).wait()


def test_spans_continue_the_callers_trace_and_are_sent_by_the_exit(checkpoints, collector):
    trace, parent = "ab" * 16, "cd" * 8
    with Server(checkpoints["llama"], "--otlp-endpoint", collector.endpoint) as server:
        request = pb.GenerateRequest(prompt=PROMPT, sampling=FIVE)
        list(server.stub.GenerateStream(request, metadata=[("traceparent", f"00-{trace}-{parent}-01")]))

    *phases, call = collector.spans
    assert (call.name, call.trace_id.hex(), call.parent_span_id.hex()) == ("GenerateStream", trace, parent)
    assert [(span.name, span.parent_span_id) for span in phases] == [
        (name, call.span_id) for name in ("queue", "prefill", "decode")
    ]
    assert {a.key: a.value.int_value for a in call.attributes}["tokenwire.completion_tokens"] == 5
    assert "private" not in str(collector.spans)


def test_spans_name_each_call_by_opentelemetrys_conventions(checkpoints, collector, tmp_path):
    (tmp_path / "keys").write_text("an-admin-key")
    flags = ["--otlp-endpoint", collector.endpoint, "--admin-key-file", tmp_path / "keys"]
    services = [*pb.DESCRIPTOR.services_by_name.values(), *adapters_pb2.DESCRIPTOR.services_by_name.values()]
    expected = {}
    with Server(checkpoints["llama"], *HTTP, *flags, "--adapter-root", tmp_path) as server:
        for method in (method for service in services for method in service.methods):
            name = f"{method.containing_service.full_name}/{method.name}"
            call = server.channel.unary_stream(f"/{name}")(b"")
            with suppress(grpc.RpcError):
                list(call)
            expected[method.name] = {
                rpc_attributes.RPC_SYSTEM_NAME: "grpc",
                rpc_attributes.RPC_METHOD: name,
                rpc_attributes.RPC_STATUS_CODE: call.code().name,
            }
        with server.steps(failing=range(9)), pytest.raises(tokenwire.TokenwireError):
            server.client.generate(PROMPT)
        fetch(server.http_address, "/v1/models")
    *calls, failed, http = [
        (
            span.name,
            {a.key: a.value.string_value for a in span.attributes if not a.key.startswith("tokenwire.")},
        )
        for span in collector.spans
    ]
    assert dict(calls) == expected
    assert failed[1][rpc_attributes.RPC_STATUS_CODE] == failed[1][error_attributes.ERROR_TYPE] == "INTERNAL"
    assert http[1] == {http_attributes.HTTP_REQUEST_METHOD: "GET", http_attributes.HTTP_ROUTE: "/v1/models"}
