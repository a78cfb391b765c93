"""Servers that the tests share."""

import warnings

import pytest

from tests.http.clients import serve
from tests.support.models import tool_models
from tokenwire_server.serving.service import Service


@pytest.fixture(autouse=True)
def _openais_own_warnings():
    """Its client warns at each use of /v1/completions, and when it writes out its own parsed message."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
    warnings.filterwarnings("ignore", "Pydantic serializer warnings")


@pytest.fixture
def requests(monkeypatch):
    """What the routes have handed to the service."""
    raws, stream = [], Service.stream

    def noted(service, raw, record, **options):
        raws.append(raw)
        return stream(service, raw, record, **options)

    monkeypatch.setattr(Service, "stream", noted)
    return raws


@pytest.fixture(scope="session")
def llama(checkpoints, fine_tunes, tmp_path_factory):
    """It samples, so that two routes give equal replies only if both pass on the seed and the filters."""
    config = tmp_path_factory.mktemp("llama") / "config.toml"
    config.write_text("[defaults]\ntemperature = 0.7")
    adapter = f"team/tuned={fine_tunes['lora'].folder}"
    with serve(
        checkpoints["llama"], "--model-name", "tiny", "--adapter", adapter, "--config", config
    ) as server:
        yield server


@pytest.fixture(scope="session")
def scripted(checkpoints):
    """It has three places, and no drafts, so that each step makes one token."""
    with serve(
        checkpoints["scripted"], "--max-running", 2, "--max-queued", 1, "--speculation", "off"
    ) as server:
        yield server


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    with serve(tool_models.save_qwen(tmp_path_factory.mktemp("qwen"))) as server:
        yield server
