"""The model that a platform mounts, and the config file that comes with it."""

import shutil
from pathlib import Path

import pytest

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.toml"))


@pytest.fixture
def mounted(tmp_path):
    (tmp_path / "repository").mkdir()
    return tmp_path / "repository"


def read(mounted, *flags, **variables):
    return read_config(list(map(str, flags)), {"TOKENWIRE_REPOSITORY": str(mounted), **variables})


def test_it_is_the_last_resort(mounted, tmp_path):
    (tmp_path / "site.toml").write_text("model = 'filed'")
    assert read(mounted).model == str(mounted)
    assert read(mounted, "--config", tmp_path / "site.toml").model == "filed"
    assert read(mounted, TOKENWIRE_MODEL="variable").model == "variable"
    assert read(mounted, "--model", "flag").model == "flag"
    with pytest.raises(StartupError, match="--model is required"):
        read(tmp_path / "absent")


def test_its_file_is_read_unless_a_model_or_a_file_is_named(mounted, tmp_path):
    (mounted / "tokenwire.toml").write_text("strip = true\nthreads = 3")
    (tmp_path / "site.toml").write_text("threads = 4")
    assert (read(mounted).strip, read(mounted, TOKENWIRE_THREADS="5").threads) == (True, 5)
    assert not read(mounted, "--model", "other").strip
    config = read(mounted, "--config", tmp_path / "site.toml")
    assert (config.model, config.strip, config.threads) == (str(mounted), False, 4)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_that_is_copied_there_serves_the_mounted_model(mounted, example):
    shutil.copy(example, mounted / "tokenwire.toml")
    assert read(mounted).model == str(mounted)


@pytest.mark.parametrize(
    "line", ["trust-remote-code = true", "listen = '127.0.0.1:1'", "otlp_endpoint = 'http://127.0.0.1:1'"]
)
def test_its_file_sets_what_is_the_operators_only_if_it_is_named(mounted, line):
    (mounted / "tokenwire.toml").write_text(line)
    name = line.split()[0].replace("-", "_")
    with pytest.raises(StartupError, match=f"came with the model, and so may not set {name}"):
        read(mounted)
    assert getattr(read(mounted, TOKENWIRE_CONFIG=str(mounted / "tokenwire.toml")), name)


def test_a_folder_that_cannot_be_read_is_named(mounted, monkeypatch):
    def denied(*_, **__):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:  # root can read any real folder
        patch.setattr(Path, "is_file", denied)
        with pytest.raises(StartupError, match="which TOKENWIRE_REPOSITORY names: Permission denied"):
            read(mounted)
