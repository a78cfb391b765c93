"""A call to each route of the route table. A route without one here fails test_every_route.py."""

from dataclasses import dataclass

from tests.http.clients import CHAT, COMPLETIONS, MESSAGES, RESPONSES, prompted


@dataclass(frozen=True)
class Sample:
    line: str  # the route's
    body: dict | None = None
    server: str = "generate"  # or "classify", "embed" or "rollouts"
    takes_a_slot: bool = True
    runs_the_model: bool = True
    needs_the_model: bool = True

    @property
    def path(self):
        return self.line.partition(" ")[2].replace("{name:path}", "tgi")

    @property
    def sent(self):
        return b"" if self.body is None and self.line.startswith("POST") else self.body

    def __str__(self):
        return f"{self.line} {self.server}"


def _tokenizing(line, body):
    return Sample(line, body, runs_the_model=False)


def _describing(line, body=None, **more):
    return Sample(line, body, takes_a_slot=False, runs_the_model=False, **more)


_GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/", "/generate", "/generate_stream")
_RERANK = {"query": "Hi", "documents": ["a", "b"]}
SAMPLES = [
    *(Sample(f"POST {path}", prompted(path, "Hi", max_tokens=2)) for path in _GENERATING),
    Sample("POST /v1/embeddings", {"input": "Hi"}, "embed"),
    Sample("POST /classify", {"input": "Hi"}, "classify"),
    *(Sample(f"POST {path}", _RERANK, "classify") for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
    *(Sample(f"POST {path}", {"texts": ["Hi"]}, "embed") for path in ("/v1/embed", "/v2/embed")),
    *(Sample(f"POST {path}", {"inputs": "Hi"}, "embed") for path in ("/embed", "/")),
    *(Sample(f"POST {path}", {"inputs": "Hi"}, "classify") for path in ("/predict", "/")),
    _tokenizing("POST /v1/messages/count_tokens", prompted(MESSAGES, "Hi")),
    _tokenizing("POST /tokenize", {"prompt": "Hi"}),
    _tokenizing("POST /detokenize", {"tokens": [9]}),
    *map(_describing, ("GET /v1/models", "GET /v1/models/{name:path}", "GET /tokenizer_info")),
    *map(_describing, ("GET /info", "GET /page/models")),
    _describing("GET /version", server="rollouts", needs_the_model=False),
    *(_describing(line, server="rollouts") for line in ("GET /server_info", "POST /pause", "POST /resume")),
    _describing("POST /v1/load_lora_adapter", {"lora_name": "a", "lora_path": "a"}, server="rollouts"),
    _describing("POST /v1/unload_lora_adapter", {"lora_name": "a"}, server="rollouts"),
]
# These are no calls: they need no key, and hold nothing of a caller's. So are the page's files.
OPEN_PATHS = {"/", "/health", "/metrics", "/openapi.json"}
