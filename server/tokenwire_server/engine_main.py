"""The engine process, which holds the model. `tokenwire-server` starts it, with a socket's number."""

import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable

from tokenwire_server.config.process import forbid_hub_kernels, set_log_level, set_up_process
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.adapter_registry import Deployment
from tokenwire_server.serving.link.host import EngineHost
from tokenwire_server.serving.link.outbox import ForwardedLog, Outbox


def load(config: Config) -> Deployment:
    """Deploy, and keep the garbage collector off all that this makes.

    A full collection would walk all of torch and transformers, and hold up the start and every stream.
    """
    set_log_level(config.log_level)
    if not config.trust_remote_code:
        forbid_hub_kernels()
    gc.disable()
    try:
        from tokenwire_server.startup.deployment import deploy
    finally:
        gc.freeze()
        gc.enable()
    deployment = deploy(config)
    gc.freeze()
    return deployment


def main(deploy: Callable[[Config], Deployment] = load) -> None:
    # systemd signals every process of a service, and the front end needs this one for its drain.
    # A handler, because a child such as the compiler would inherit SIG_IGN.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)  # or a child would keep the link open after this process has died
    outbox = Outbox(connection)
    sys.stderr = ForwardedLog(outbox)
    set_up_process()
    try:
        EngineHost(connection.makefile("rb"), outbox).run(deploy)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    # The front end may have been killed, so this ends the grammar workers and any compiler too.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
