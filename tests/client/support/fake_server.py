"""A scripted gRPC server that records what it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.rpc import status_pb2
from grpc_health.v1 import health, health_pb2_grpc

from tests.client.support.fake_adapters import FakeAdapters
from tokenwire.v1 import adapters_pb2_grpc, inference_pb2_grpc
from tokenwire.v1 import inference_pb2 as pb

# Only a failing test waits this long.
PATIENCE_SECONDS = 120
MAX_REQUEST_BYTES = 100_000


def last_chunk(text="", finish_reason=pb.FINISH_REASON_EOS, truncated_prompt_tokens=0):
    usage = pb.Usage(
        prompt_tokens=5,
        completion_tokens=3,
        cached_prompt_tokens=4,
        truncated_prompt_tokens=truncated_prompt_tokens,
    )
    timings = pb.Timings(queue_seconds=0.125, first_token_seconds=0.25, total_seconds=0.75)
    summary = pb.Summary(finish_reason=finish_reason, usage=usage, seed=7, request_id="r1", timings=timings)
    return pb.GenerateStreamResponse(text=text, token_ids=[2], summary=summary)


def abort(context, code, message, *details):
    status = status_pb2.Status(code=code.value[0], message=message)
    for detail in details:
        status.details.add().Pack(detail)
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    context.abort(code, message)


class AuthorizationLog(grpc.ServerInterceptor):
    """Appends each call's method and its authorization, or None, to `calls`."""

    def __init__(self, calls):
        self._calls = calls

    def intercept_service(self, continuation, details):
        authorization = dict(details.invocation_metadata).get("authorization")
        self._calls.append((details.method.rpartition("/")[2], authorization))
        return continuation(details)


class FakeServer(inference_pb2_grpc.InferenceServiceServicer):
    """Sends `chunks`; then it fails if `fail_with` was called, or waits for a cancel if `hang` was."""

    def __init__(self, adapter_service=True):
        self.chunks = [
            pb.GenerateStreamResponse(text="Hello", token_ids=[10]),
            pb.GenerateStreamResponse(text=" 🦙", token_ids=[11]),
            last_chunk(),
        ]
        self.info = pb.GetModelInfoResponse(
            model="tiny", has_chat_template=True, task=pb.TASK_GENERATE, limits={"max_running": 1}
        )
        self.health = health.HealthServicer()
        self.requests = []
        self.calls = []
        self.resume = threading.Event()
        self.resume.set()
        self.adapters = FakeAdapters(self.resume)
        self._failure = None
        self._hangs = False
        self._hanging = threading.Event()
        self._cancelled = threading.Event()

        options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)]
        options.append(("grpc.http2.min_ping_interval_without_data_ms", 500))  # as in the released server
        log = AuthorizationLog(self.calls)
        self._server = grpc.server(ThreadPoolExecutor(4), interceptors=[log], options=options)
        if adapter_service:
            adapters_pb2_grpc.add_AdapterServiceServicer_to_server(self.adapters, self._server)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def stop(self):
        self.resume.set()
        self._server.stop(None).wait()

    def fail_with(self, code, message, *details):
        self._failure = (code, message, *details)

    def recover(self):
        self._failure = None

    def hang(self):
        self.chunks = self.chunks[:-1]
        self._hangs = True

    def is_hanging(self):
        return self._hanging.wait(PATIENCE_SECONDS)

    def saw_cancel(self):
        return self._cancelled.wait(PATIENCE_SECONDS)

    def Generate(self, request, context):
        # The two messages have the same fields, and merging joins all of them but the strings.
        chunks = list(self.GenerateStream(request, context))
        reply = pb.GenerateResponse.FromString(b"".join(chunk.SerializeToString() for chunk in chunks))
        reply.text = "".join(chunk.text for chunk in chunks)
        reply.reasoning = "".join(chunk.reasoning for chunk in chunks)
        return reply

    def GenerateStream(self, request, context):
        self.requests.append(request)
        ended = threading.Event()

        def end():
            self._cancelled.set()  # a call that hangs can end in no other way
            ended.set()

        if self._hangs and not context.add_callback(end):
            end()
        for chunk in self.chunks:
            yield chunk
            self.resume.wait()
        self._abort_if_failing(context)
        if self._hangs:
            self._hanging.set()
            ended.wait()

    def Tokenize(self, request, context):
        self.requests.append(request)
        self._abort_if_failing(context)
        return pb.TokenizeResponse(token_ids=[1, 20], rendered_prompt="<s>Hi", token_bytes=[b"<s>", b"Hi"])

    def GetModelInfo(self, request, context):
        return self.info

    def _abort_if_failing(self, context):
        if self._failure:
            abort(context, *self._failure)
