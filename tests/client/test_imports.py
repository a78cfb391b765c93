"""What importing the package loads and offers."""

import subprocess
import sys

import pytest

import tokenwire


def run_and_list_modules(code):
    script = f"import sys\ntry:\n  {code}\nfinally:\n  print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return result.stdout, set(result.stderr.split())


def test_help_loads_nothing_slow():
    stdout, loaded = run_and_list_modules(
        "from tokenwire._cli import main; sys.argv[1:] = ['--help']; main()"
    )
    assert stdout.startswith("usage: tokenwire")
    slow = {"grpc", "google.protobuf", "rich", "prompt_toolkit", "markdown_it", "shtab", "asyncio"}
    assert loaded & {*slow, "tokenwire._cli.commands.chat.command"} == {
        "tokenwire._cli.commands.chat.command"
    }


def test_the_whole_client_loads_nothing_of_the_server():
    _, loaded = run_and_list_modules("from tokenwire import *")
    assert loaded & {"grpc", "torch", "numpy", "transformers", "tokenwire_server"} == {"grpc"}


def test_public_names():
    assert [getattr(tokenwire, name).__name__ for name in dir(tokenwire)] == sorted(tokenwire.__all__)
    with pytest.raises(AttributeError, match="no attribute 'Cleint'"):
        tokenwire.Cleint  # noqa: B018
