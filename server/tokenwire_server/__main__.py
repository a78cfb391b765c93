"""The `tokenwire-server` command."""

import asyncio
import io
import logging
import os
import signal
import sys
from importlib.util import find_spec
from typing import NoReturn

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config
from tokenwire_server.config.settings import Config

# With Python's default of 5 ms, a busy engine thread makes every gRPC message wait for the GIL.
_SWITCH_INTERVAL_SECONDS = 0.0005


def _log_to_stderr() -> None:
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", force=True
    )


async def _serve(config: Config) -> None:
    from tokenwire_server.app import App
    from tokenwire_server.serving.log_stream import LogStream
    from tokenwire_server.serving.reporter import request_log

    if sys.stderr:  # all of it, since libraries and warnings write there too
        sys.stderr = LogStream(sys.stderr)
        _log_to_stderr()
    # A handler of its own leaves out the prefix, so that the whole line is JSON.
    request_log.addHandler(logging.StreamHandler())
    request_log.propagate = False
    app = App(config)

    def stop() -> None:
        if app.stopping.is_set():  # a second signal does not wait for the drain
            _exit(130)
        app.stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    await app.run()


def _exit(status: int) -> NoReturn:
    # os._exit, because a normal exit aborts if the loading thread is inside torch at that moment.
    sys.stdout.flush()
    sys.stderr.close()
    os._exit(status)


def main() -> NoReturn:
    _log_to_stderr()
    logging.getLogger("tokenwire_server").setLevel(logging.INFO)
    # gRPC's C core would repeat our errors in its own words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        config = read_config(sys.argv[1:], os.environ)
        if not all(map(find_spec, ("torch", "transformers", "grpc_reflection", "psutil", "llguidance"))):
            raise StartupError("only the client is installed; install tokenwire with its [server] extra")
        if config.check:
            from tokenwire_server.startup.check import run_check

            if isinstance(sys.stdout, io.TextIOWrapper):  # a folder's name may not fit the terminal
                sys.stdout.reconfigure(errors="backslashreplace")
            _exit(0 if run_check(config) else 1)
        asyncio.run(_serve(config))
    except KeyboardInterrupt:
        _exit(130)
    except StartupError as error:
        print(f"tokenwire-server: {error}", file=sys.stderr)
        _exit(1)
    _exit(0)


if __name__ == "__main__":
    main()
