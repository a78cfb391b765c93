"""Starts tokenwire and vLLM through their commands, with the same model, adapters and limits."""

import json
import shlex
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from importlib.metadata import version
from pathlib import Path

import tokenwire
from benchmarks.gpu.options import OURS_DRAFTING, saved_model, shape_of
from benchmarks.gpu.run import CheckError, Run, process_group
from benchmarks.gpu.shapes import CONTEXT, LORA_RANK, LORAS
from benchmarks.harness.systems import free_port

_PROBE_SECONDS = 2
_SHOWN_LOG_CHARACTERS = 2500
_VLLM_METHODS = {"nf4": "bitsandbytes", "fp8": "fp8"}  # by our --quantize
_VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # without it, vLLM opens a socket to a public address to learn its own
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # FlashInfer does not fit the kit, so top-p is vLLM's Triton kernel
}


class Server:
    """One of the servers of `options`, starting in the background. `stack` ends it."""

    address: str
    version = ""  # known once it is ready

    def __init__(self, name: str, run: Run, stack: ExitStack) -> None:
        self.name, self._run, self._port = name, run, free_port()
        self._model, self._shape = saved_model(run.options), shape_of(run.options)
        kind = name.partition("-")[2]
        self._quantize = kind if kind in _VLLM_METHODS and not self._shape.is_nf4 else None
        self._log: Path = run.options.out / f"{name}.log"
        command, variables = self._command()
        run.say(f"{name}: {shlex.join([*map('='.join, variables.items()), *command])}")
        self._started = time.monotonic()
        with self._log.open("a") as log:
            self._process = stack.enter_context(process_group(command, log, variables))

    def _command(self) -> tuple[list[str], dict[str, str]]:
        raise NotImplementedError

    def _probe(self) -> None:
        """Set `version` if the server is ready."""
        raise NotImplementedError

    def is_ready(self, deadline: float) -> bool:
        with suppress(OSError, tokenwire.TokenwireError):
            self._probe()
        seconds = time.monotonic() - self._started
        if self.version:
            self._run.say(f"{self.name} {self.version} was ready after {seconds:.0f} s.")
        elif self.has_ended or time.monotonic() > deadline:
            cause = "it ended" if self.has_ended else "it was not ready"
            raise CheckError(f"{cause} after {seconds:.0f} s\n{self.end_of_log()}")
        return bool(self.version)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def compilations(self) -> int:
        """How many kernels it has compiled since it got ready. Only vLLM does that, and logs each."""
        return self._log.read_bytes().count(b"JIT compilation during inference")

    def end_of_log(self) -> str:
        return self._log.read_text(errors="replace")[-_SHOWN_LOG_CHARACTERS:]


class Tokenwire(Server):
    def _command(self) -> tuple[list[str], dict[str, str]]:
        self.address, options = f"127.0.0.1:{self._port}", self._run.options
        return [
            *(sys.executable, "-m", "tokenwire_server", f"--model={self._model.folder}"),
            *(f"--listen={self.address}", f"--device={options.device}", "--runner=torch", "--dtype=bfloat16"),
            f"--quantize={self._quantize or 'auto'}",
            f"--speculation={'auto' if self.name == OURS_DRAFTING else 'off'}",
            f"--max-running={max(options.streams)}",
            f"--max-context={CONTEXT}",
            f"--kv-cache-bytes={self._shape.kv_cache_bytes}",
            *(f"--adapter={name}={folder}" for name, folder in self._model.loras.items()),
        ], {}

    def _probe(self) -> None:
        with tokenwire.Client(self.address, timeout=_PROBE_SECONDS) as client:
            if client.health():
                reason = client.info().backend_reason
                self._run.say(f"{self.name}: {reason}.")
                if fell_back(reason, self._run.options.device):
                    self._run.fail(f"{self.name} fell back: {reason}")
                self.version = version("tokenwire")


class Vllm(Server):
    """Its compilation, graphs, scheduler and attention backend are its defaults."""

    def _command(self) -> tuple[list[str], dict[str, str]]:
        self.address = f"http://127.0.0.1:{self._port}"
        return [
            *("vllm", "serve", str(self._model.folder), "--host=127.0.0.1", f"--port={self._port}"),
            *([f"--quantization={_VLLM_METHODS[self._quantize]}"] if self._quantize else []),
            f"--max-num-seqs={max(self._run.options.streams)}",
            f"--max-model-len={CONTEXT}",
            f"--kv-cache-memory-bytes={self._shape.kv_cache_bytes}",
            "--gpu-memory-utilization=0.1",  # with the flag above, only the share that must be free at start
            "--disable-uvicorn-access-log",
            "--jit-monitor-verbose",  # logs each late compilation, and not only a kernel's first
            *("--enable-lora", f"--max-loras={LORAS}", f"--max-lora-rank={LORA_RANK}", "--lora-modules"),
            *(f"{name}={folder}" for name, folder in self._model.loras.items()),
        ], _VLLM_VARIABLES

    def _probe(self) -> None:
        connection = HTTPConnection("127.0.0.1", self._port, timeout=_PROBE_SECONDS)
        try:
            connection.request("GET", "/version")
            self.version = json.load(connection.getresponse())["version"]
        finally:
            connection.close()


def start(name: str, run: Run, stack: ExitStack) -> Server:
    return (Vllm if name.startswith("vllm") else Tokenwire)(name, run, stack)


def fell_back(reason: str, device: str) -> bool:
    """Whether a backend's reason names a slower path than the fastest, or a fallback after it."""
    return ("torch runner" if device == "cpu" else "CUDA graphs") not in reason or ";" in reason
