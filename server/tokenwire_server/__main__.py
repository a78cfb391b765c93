"""The `tokenwire-server` command."""

import sys
from typing import NoReturn

from tokenwire_server.launch import launch
from tokenwire_server.serving.link.process import ENGINE_MODULE


def main(engine_module: str = ENGINE_MODULE) -> NoReturn:
    launch(sys.argv[1:], engine_module=engine_module)


if __name__ == "__main__":
    main()
