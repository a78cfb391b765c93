"""The declaration of every setting. Flags, variables, TOML keys and --help are derived from it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.request import Options
from tokenwire_server.config import values
from tokenwire_server.config.predecessor import Predecessor
from tokenwire_server.config.values import count, switch

PROMPT_PLACEHOLDER = "{prompt}"
PLAIN_CHAT = "plain"
HUB_PREFIX = "hub:"


@dataclass(frozen=True)
class Setting:
    parse: Callable[[str], Any]
    metavar: str
    about: str
    repeats: bool = False
    may_be_path: bool = False  # if so, a TOML value is tried relative to the file's folder first


def _setting(default: Any, parse: Callable[[str], Any], metavar: str, about: str, **kind: bool) -> Any:
    # Settings stay out of the repr, because some hold keys.
    return field(default=default, repr=False, metadata={"setting": Setting(parse, metavar, about, **kind)})


def _path(default: Any, parse: Callable[[str], Any], metavar: str, about: str, repeats: bool = False) -> Any:
    return _setting(default, parse, metavar, about, repeats=repeats, may_be_path=True)


def _choice(choices: Sequence[str], about: str) -> Any:
    return _setting(choices[0], values.one_of(*choices), "|".join(choices), about)


def _switch(about: str) -> Any:
    return _setting(False, switch, "", about)


def _chat_template(text: str) -> str:
    return text if text == PLAIN_CHAT or "{{" in text else values.file_text(text)


def _prompt_template(text: str) -> str:
    if text.count(PROMPT_PLACEHOLDER) != 1:
        raise ValueError(f"must hold {PROMPT_PLACEHOLDER} once")
    return text


def _buffer_bytes(text: str) -> int:
    # With less, one principal's quota would leave another no room to read a request of the largest size.
    if (size := values.byte_count(text)) < 2**27:
        raise ValueError("must be at least 128MiB")
    return size


MOST_DEFAULT_RUNNING, MOST_DEFAULT_QUEUED = 128, 256
_LEAST_CONNECTION_CALLS = 256


@dataclass(frozen=True)
class Config:
    """The server's settings. None means that the value is derived from the model or the machine."""

    model: str = _path("", str, "MODEL", "a hub id or a folder: a model, an adapter, or both (required)")
    revision: str | None = _setting(None, str, "REV", "a branch, tag or commit of a hub model")
    base_model: str | None = _path(
        None, str, "MODEL", "the base, in place of the one that an adapter records"
    )
    task: str = _choice(
        ("auto", "generate", "classify", "embed"), "what the model does; auto reads its folder"
    )
    images: str = _choice(
        ("auto", "on", "off"), "auto loads a vision tower at the first image, and on loads it at start-up"
    )
    trust_remote_code: bool = _switch("run Python code that comes with the model")

    adapter: Sequence[tuple[str, str]] = _path(
        (),
        values.named_source,
        "NAME=SOURCE",
        "an adapter that requests can choose, or a Trainer's FOLDER of checkpoints; repeatable",
        repeats=True,
    )
    serve_base: bool = _switch("where --model is an adapter, let callers go without it by asking for @base")
    admin_key_file: values.KeyFile | None = _path(  # noqa: RUF009
        None, values.key_file, "FILE", "keys that switch on AdapterService"
    )
    adapter_root: Sequence[str] = _path(
        (), str, "PLACE", "a folder, or hub:OWNER, that AdapterService may read; repeatable", repeats=True
    )
    rollouts: str | None = _path(
        None, str, "FOLDER", "serve TRL's asynchronous trainer, which may load adapters from this folder"
    )
    max_adapters: int = _setting(64, count(1, 4096), "N", "named adapters held at once")
    max_adapter_bytes: int = _setting(2**31, values.byte_count, "SIZE", "the size of one named adapter")

    backend: str = _choice(("auto", "batching", "generate"), "auto takes the fastest that fits the model")
    runner: str = _choice(("auto", "native", "torch"), "what computes the batching backend's steps")
    device: str = _setting(
        "auto",
        values.device,
        "DEVICE",
        "auto, cpu, cuda, cuda:N or mps; auto takes one GPU, or all if need be",
    )
    tensor_parallel: int | None = _setting(
        None, count(1, 64), "N", "shard the model over N cards; by default over all, if one has no room"
    )
    dtype: str = _choice(("auto", "float32", "bfloat16", "float16"), "auto keeps the weights as saved")
    quantize: str = _choice(
        ("auto", "int8", "int4", "nf4", "fp8"), "quantize the linear layers on loading; auto does not"
    )
    speculation: str = _choice(
        ("auto", "off"), "auto drafts the likely next tokens, and verifies them in one step"
    )
    draft_model: str | None = _path(
        None, str, "MODEL", "a small model with the same vocabulary, to draft with"
    )
    gpu_kernels: str = _choice(("auto", "off"), "auto uses Triton kernels on a GPU")
    cuda_graphs: str = _choice(("auto", "off"), "auto captures steps as graphs, if the kernels are in use")

    listen: str = _setting("127.0.0.1:50051", values.address, "HOST:PORT", "where to serve; port 0 picks one")
    http_listen: str | None = _setting(
        None, values.address, "HOST:PORT", "serve the HTTP API, /metrics and /health there"
    )
    model_name: Sequence[str] = _setting(
        (), str, "NAME", "another name for the model over HTTP; repeatable", repeats=True
    )
    reply_shape: str = _choice(
        (
            *("auto", "generated_text_list", "generated_text", "response"),
            *("summary_text", "translation_text", "pipeline"),
        ),
        "the JSON that POST / answers inputs with",
    )
    unknown_fields: str = _choice(("refuse", "warn"), "what HTTP does with a field that it does not support")
    health_listen: str | None = _setting(
        None, values.address, "HOST:PORT", "a plaintext port for probes alone"
    )
    api_key_file: values.KeyFile | None = _path(  # noqa: RUF009
        None, values.key_file, "FILE", "keys, of which inference needs one"
    )
    allow_anonymous: bool = _switch("listen beyond loopback without keys or client certificates")
    allow_origin: Sequence[str] = _setting(
        (), values.origin, "ORIGIN", "a web origin that may call the HTTP port; repeatable", repeats=True
    )
    tls_cert: str | None = _path(None, values.file_name, "FILE", "a PEM certificate chain; switches on TLS")
    tls_key: str | None = _path(None, values.file_name, "FILE", "its PEM private key")
    tls_client_ca: str | None = _path(
        None, values.file_name, "FILE", "callers need a certificate from these CAs"
    )
    max_connection_seconds: int | None = _setting(
        None, count(1, 10**6), "S", "ask callers to reconnect this often, so that they find new replicas"
    )
    log_level: str = _choice(("info", "warning", "error"), "info logs the start and a line for each request")
    vllm_metrics: bool = _switch("also give the queue, cache and adapter gauges under vLLM's names")
    otlp_endpoint: str | None = _setting(None, values.url, "URL", "send spans to this OTLP/gRPC collector")

    max_running: int | None = _setting(None, count(1, 4096), "N", "requests computed at once")
    max_queued: int | None = _setting(None, count(0, 2**20), "N", "requests that may wait beyond those")
    max_buffer_bytes: int = _setting(
        2**30, _buffer_bytes, "SIZE", "memory for all requests and replies; a caller may hold half"
    )
    max_connections: int | None = _setting(None, count(2, 2**20), "N", "open connections on each port")
    max_context: int | None = _setting(None, count(2, 2**24), "N", "tokens in a prompt and its reply")
    kv_cache_bytes: int | None = _setting(None, values.byte_count, "SIZE", "the batching backend's KV cache")
    threads: int | None = _setting(None, count(1, 1024), "N", "compute threads; follows the CPU quota")
    stuck_seconds: int = _setting(300, count(1, 10**6), "S", "liveness fails if work stalls this long")
    drain_delay_seconds: float = _setting(
        0.0, values.seconds, "S", "how long to go on accepting after SIGTERM"
    )
    drain_seconds: float = _setting(25.0, values.seconds, "S", "how long open calls may take after that")

    system_prompt: str | None = _setting(None, str, "TEXT", "system text that starts every chat")
    chat_template: str | None = _path(
        None, _chat_template, "TEMPLATE", "Jinja text, a file of it, or plain for User: and Assistant: lines"
    )
    prompt_template: str | None = _setting(None, _prompt_template, "TEXT", "wraps a raw prompt at {prompt}")
    prompt_as_chat: bool = _switch("treat a raw prompt as a user's chat message")
    strip: bool = _switch("remove whitespace from both ends of every reply")

    check: bool = _switch("compare this configuration with plain transformers and peft, report, and exit")
    check_prompts: Sequence[str] = _path((), values.file_lines, "FILE", "prompts for --check, one a line")

    # The TOML file's tables.
    defaults: Options = field(default_factory=Options)
    fixed: Options = field(default_factory=Options)

    predecessor: Predecessor | None = field(default=None, repr=False)  # set by a reload

    def __post_init__(self) -> None:
        names = [name for name, _ in self.adapter]
        conflicts = {
            "--model is required: give a hub id or the folder of a saved model": not self.model,
            "--runner, --kv-cache-bytes and --rollouts do not apply to --backend generate": (
                self.backend == "generate" and self.needs_batching
            ),
            "--draft-model needs speculation, and so the native runner on a CPU": self.draft_model
            and (self.speculation == "off" or self.backend == "generate" or self.runner == "torch"),
            "--tensor-parallel needs the torch runner, on Linux": self.needs_ranks
            and (self.backend == "generate" or self.runner == "native" or sys.platform != "linux"),
            "--draft-model cannot go with --tensor-parallel": self.draft_model and self.needs_ranks,
            "two --adapter flags have the same name": len(set(names)) < len(names),
            f"there are more --adapter flags than --max-adapters, which is {self.max_adapters}; "
            "each checkpoint in a Trainer's folder counts as one": (len(names) > self.max_adapters),
            "a --model-name is also the name of an --adapter": set(names) & set(self.model_name),
            "--adapter-root needs --admin-key-file": self.adapter_root and not self.admin_key_file,
            "--tls-cert and --tls-key need each other": bool(self.tls_cert) != bool(self.tls_key),
            "--tls-client-ca needs --tls-cert": self.tls_client_ca and not self.tls_cert,
            "--allow-origin needs --http-listen": self.allow_origin and not self.http_listen,
            "--rollouts needs a folder": self.rollouts == "",
            "--rollouts needs --http-listen, such as 127.0.0.1:8000": self.rollouts and not self.http_listen,
            "--rollouts cannot go with --api-key-file, since TRL sends no key": (
                self.rollouts and self.api_key_file
            ),
            "--vllm-metrics needs --http-listen": self.vllm_metrics and not self.http_listen,
            "a key is in both --api-key-file and --admin-key-file": (
                self.api_key_file
                and self.admin_key_file
                and set(self.api_key_file.keys) & set(self.admin_key_file.keys)
            ),
            "--check-prompts needs --check": self.check_prompts and not self.check,
        }
        for message, found in conflicts.items():
            if found:
                raise StartupError(message)

    @property
    def max_connection_calls(self) -> int:
        """Open calls on one gRPC connection. It is above the admission limit, so that overload shows."""
        queued = MOST_DEFAULT_QUEUED if self.max_queued is None else self.max_queued
        return max(_LEAST_CONNECTION_CALLS, 2 * ((self.max_running or MOST_DEFAULT_RUNNING) + queued))

    @property
    def loads_adapters(self) -> bool:
        """Whether callers may load adapters while it serves."""
        return bool(self.admin_key_file or self.rollouts)

    @property
    def takes_named_adapters(self) -> bool:
        return bool(self.adapter) or self.loads_adapters

    @property
    def needs_ranks(self) -> bool:
        """Whether one process would ignore a setting."""
        return (self.tensor_parallel or 1) > 1

    @property
    def needs_batching(self) -> bool:
        """Whether falling back to the generate backend would ignore a setting."""
        return (
            self.backend == "batching" or self.runner != "auto" or bool(self.kv_cache_bytes or self.rollouts)
        )


SETTINGS: dict[str, Setting] = {
    name: entry.metadata["setting"] for name, entry in Config.__dataclass_fields__.items() if entry.metadata
}
