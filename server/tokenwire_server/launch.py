"""Runs the server in this process, from its settings to its exit status."""

import asyncio
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.process import forbid_hub_kernels, log_to_stderr, set_log_level, set_up_process
from tokenwire_server.serving.link.process import ENGINE_MODULE, EngineProcess

if TYPE_CHECKING:
    from tokenwire_server.app import App
    from tokenwire_server.config.settings import Config

_EXTRA_PACKAGES = ("torch", "transformers", "pydantic", "grpc_reflection", "psutil", "llguidance")


def print_failure(error: StartupError) -> None:
    print(f"tokenwire-server: {error}", file=sys.stderr)


def launch(
    arguments: Sequence[str],
    keywords: Mapping[str, Any] | None = None,
    *,
    on_ready: Callable[["App"], None] = lambda _: None,
    on_failure: Callable[[StartupError], None] = print_failure,
    engine_module: str = ENGINE_MODULE,
) -> NoReturn:
    set_up_process()
    # gRPC's C core would repeat our errors in its own words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        if not all(map(find_spec, _EXTRA_PACKAGES)):
            raise StartupError("only the client is installed; install tokenwire with its [server] extra")
        from tokenwire_server.config.reading import read_config  # needs that extra

        config = read_config(arguments, os.environ, keywords)
        set_log_level(config.log_level)
        if config.check:
            _exit(0 if _check(config) else 1)
        process = EngineProcess(engine_module)  # first, so that both processes import at once
        try:
            asyncio.run(_serve(config, process, on_ready))
        finally:
            process.end()
    except KeyboardInterrupt:
        _exit(130)
    except StartupError as error:
        on_failure(error)
        _exit(1)
    _exit(0)


def _check(config: "Config") -> bool:
    if not config.trust_remote_code:
        forbid_hub_kernels()
    from tokenwire_server.startup.check.command import run_check

    if isinstance(sys.stdout, io.TextIOWrapper):  # a folder's name may not fit the terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    return run_check(config)


async def _serve(config: "Config", process: EngineProcess, on_ready: Callable[["App"], None]) -> None:
    from tokenwire_server.app import App
    from tokenwire_server.serving.telemetry.log_stream import LogStream
    from tokenwire_server.serving.telemetry.reporter import request_log

    if sys.stderr:  # all of it, since libraries and warnings write there too
        sys.stderr = LogStream(sys.stderr)
        log_to_stderr()
    # A handler of its own leaves out the prefix, so that the whole line is JSON.
    request_log.addHandler(logging.StreamHandler())
    request_log.propagate = False
    app = App(config, process, on_ready)
    gc.freeze()  # a full collection would walk all that has been imported, and hold up the probes

    def stop() -> None:
        if app.stopping.is_set():  # a second signal does not wait for the drain
            app.engines.kill()
            _exit(130)
        app.stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    await app.run()


def _exit(status: int) -> NoReturn:
    # os._exit, because a normal exit waits for threads that cannot be interrupted.
    sys.stdout.flush()
    sys.stderr.close()
    os._exit(status)
