"""The `tokenwire-server` command."""

import asyncio
import gc
import io
import logging
import os
import signal
import sys
from importlib.util import find_spec
from typing import NoReturn

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.process import forbid_hub_kernels, log_to_stderr, set_up_process
from tokenwire_server.config.reading import read_config
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.link.process import ENGINE_MODULE, EngineProcess


async def _serve(config: Config, process: EngineProcess) -> None:
    from tokenwire_server.app import App
    from tokenwire_server.serving.telemetry.log_stream import LogStream
    from tokenwire_server.serving.telemetry.reporter import request_log

    if sys.stderr:  # all of it, since libraries and warnings write there too
        sys.stderr = LogStream(sys.stderr)
        log_to_stderr()
    # A handler of its own leaves out the prefix, so that the whole line is JSON.
    request_log.addHandler(logging.StreamHandler())
    request_log.propagate = False
    app = App(config, process)
    gc.freeze()  # a full collection would walk all that has been imported, and hold up the probes

    def stop() -> None:
        if app.stopping.is_set():  # a second signal does not wait for the drain
            process.end()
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


def main(engine_module: str = ENGINE_MODULE) -> NoReturn:
    set_up_process()
    # gRPC's C core would repeat our errors in its own words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        config = read_config(sys.argv[1:], os.environ)
        if not all(map(find_spec, ("torch", "transformers", "grpc_reflection", "psutil", "llguidance"))):
            raise StartupError("only the client is installed; install tokenwire with its [server] extra")
        if config.check:
            if not config.trust_remote_code:
                forbid_hub_kernels()
            from tokenwire_server.startup.check.command import run_check

            if isinstance(sys.stdout, io.TextIOWrapper):  # a folder's name may not fit the terminal
                sys.stdout.reconfigure(errors="backslashreplace")
            _exit(0 if run_check(config) else 1)
        process = EngineProcess(engine_module)  # first, so that both processes import at once
        try:
            asyncio.run(_serve(config, process))
        finally:
            process.end()
    except KeyboardInterrupt:
        _exit(130)
    except StartupError as error:
        print(f"tokenwire-server: {error}", file=sys.stderr)
        _exit(1)
    _exit(0)


if __name__ == "__main__":
    main()
