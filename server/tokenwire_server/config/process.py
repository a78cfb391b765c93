"""The interpreter's settings in each of the server's processes."""

import logging
import sys

# With Python's default of 5 ms, one busy thread would hold up every step, or every gRPC message.
_SWITCH_INTERVAL_SECONDS = 0.0005


def log_to_stderr() -> None:
    """Call it again after replacing sys.stderr."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", force=True
    )


def set_up_process() -> None:
    log_to_stderr()
    logging.getLogger("tokenwire_server").setLevel(logging.INFO)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
