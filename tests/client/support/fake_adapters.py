"""An adapter service that keeps its adapters in a dict."""

from grpc import StatusCode

from tokenwire.v1 import adapters_pb2 as pb
from tokenwire.v1 import adapters_pb2_grpc

KEY = "s3cret-K3y_+/="
CHAT = {"name": "chat", "source": "org/chat", "version": 1, "rank": 16, "size_bytes": 12 * 2**20}
# What loading "/srv/sql" as "sql" gives.
SQL = {"name": "sql", "source": "/srv/sql", "version": 2, "rank": 8, "size_bytes": 3 * 2**19}
LIMITS = {"max_adapters": 4, "max_adapter_bytes": 2**30}
RELOADED = {"model": "/srv/v2", "fingerprint": "a-b", "changed": ["chat template", "dtype"], "adapters": []}


class FakeAdapters(adapters_pb2_grpc.AdapterServiceServicer):
    """A call waits until the event `resume` is set."""

    def __init__(self, resume):
        self._resume = resume
        self.loaded = {"chat": CHAT}

    def LoadAdapter(self, request, context):
        self._admit(context)
        if not request.source.startswith("/srv/"):
            context.abort(StatusCode.PERMISSION_DENIED, "outside /srv")
        self.loaded[request.name] = SQL | {"name": request.name, "source": request.source}
        return pb.LoadAdapterResponse(adapter=self.loaded[request.name])

    def UnloadAdapter(self, request, context):
        self._admit(context)
        if self.loaded.pop(request.name, None) is None:
            context.abort(StatusCode.NOT_FOUND, "no such adapter")
        return pb.UnloadAdapterResponse()

    def ListAdapters(self, request, context):
        self._admit(context)
        return pb.ListAdaptersResponse(adapters=self.loaded.values(), **LIMITS)

    def ReloadModel(self, request, context):
        self._admit(context)
        return pb.ReloadModelResponse(**RELOADED | {"model": request.source})

    def _admit(self, context):
        self._resume.wait()
        if dict(context.invocation_metadata()).get("authorization") != f"Bearer {KEY}":
            context.abort(StatusCode.UNAUTHENTICATED, "not a right key")
