"""A plugin for a GPU machine that can fetch nothing: it skips, by name, what needs something absent."""

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

_OURS = ("tokenwire", "tokenwire_server", "tests", "benchmarks")


def _absent(error):
    while error:
        if isinstance(error, ModuleNotFoundError) and error.name and error.name.split(".")[0] not in _OURS:
            return f"needs the package {error.name}"
        if isinstance(error, LocalEntryNotFoundError):
            return "needs a model from the hub"
        error = error.__cause__ or error.__context__
    return None


def _skipping():
    try:
        return (yield)
    except Exception as error:
        if reason := _absent(error):
            pytest.skip(reason)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skipping())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skipping())


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if reason := _absent(error):
                pytest.skip(f"{self.nodeid} {reason}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)
