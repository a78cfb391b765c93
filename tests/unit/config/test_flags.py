import re
from pathlib import Path

import pytest

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config
from tokenwire_server.config.settings import SETTINGS, Config


def test_a_flag_beats_a_variable():
    variables = {"TOKENWIRE_MODEL": "m", "TOKENWIRE_THREADS": "3", "TOKENWIRE_TRUST_REMOTE_CODE": "True"}
    assert read_config([], variables) == Config("m", threads=3, trust_remote_code=True)
    assert read_config(["--threads", "4", "--no-trust-remote-code"], variables) == Config("m", threads=4)


def test_a_choice_may_be_in_any_letter_case():
    config = read_config(["--model", "m", "--quantize", "NF4", "--device", "CPU"], {})
    assert (config.quantize, config.device) == ("nf4", "cpu")


def test_the_defaults_are_safe():
    config = read_config(["--model", "m"], {"TOKENWIRE_PORT": "tcp://10.0.0.1:50051"})
    assert (config.listen, config.trust_remote_code) == ("127.0.0.1:50051", False)


@pytest.mark.parametrize(
    ("text", "size"), [("1000", 1000), ("512MiB", 2**29), ("2 gb", 2 * 10**9), ("1.5Gi", 3 * 2**29)]
)
def test_sizes(text, size):
    assert read_config(["--model", "m", "--kv-cache-bytes", text], {}).kv_cache_bytes == size


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model=", "--model is required"),
        ("--threads 0", "--threads must be a whole number from 1 to 1024, got '0'"),
        ("--dtype fp16", "--dtype must be one of auto, float32, bfloat16, float16"),
        ("--listen 50051", "--listen must be HOST:PORT"),
        ("--listen a:70000", "--listen must be HOST:PORT"),
        ("--drain-seconds nan", "--drain-seconds must be a number"),
        ("--kv-cache-bytes lots", "--kv-cache-bytes must be a size"),
        ("--device gpu", "--device must be auto, cpu"),
        ("--max-run 3", "unrecognized arguments: --max-run"),
        ("--adapter folder", "--adapter must be NAME=SOURCE"),
        ("--adapter a=x --adapter a=y", "the same name"),
        ("--adapter a=x --adapter b=y --max-adapters 1", "more --adapter flags than --max-adapters"),
        ("--adapter-root here", "--adapter-root needs --admin-key-file"),
        ("--rollouts run", "--rollouts needs --http-listen"),
        ("--rollouts run --backend generate", "do not apply to --backend generate"),
        ("--admin-key-file /no/such/file", "--admin-key-file must be a file that can be read"),
        ("--prompt-template Hello", "must hold {prompt} once"),
        ("--backend generate --runner torch", "do not apply to --backend generate"),
    ],
)
def test_a_bad_flag_is_named(flags, cause):
    with pytest.raises(StartupError, match=cause):
        read_config(flags.split(), {"TOKENWIRE_MODEL": "m"})


def test_a_bad_variable_is_named():
    with pytest.raises(StartupError, match="TOKENWIRE_MAX_QUEUED must be"):
        read_config(["--model", "m"], {"TOKENWIRE_MAX_QUEUED": "-1"})


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[3] / "docs/server.md").read_text()
    flags = {name.replace("_", "-") for name in ("config", *SETTINGS)}
    assert set(re.findall(r"^\| `--([a-z-]+)", manual, re.M)) == flags


def test_a_trainers_folder_gives_an_adapter_for_each_checkpoint(tmp_path):
    run = tmp_path / "lr=1e-4"
    for name in ("checkpoint-100", "checkpoint-20", "checkpoint-best", "runs"):
        (run / name).mkdir(parents=True)

    def adapters(flag):
        return dict(read_config(["--model", "m", "--adapter", flag], {}).adapter)

    assert adapters(f"a={run}") == {f"a/checkpoint-{n}": str(run / f"checkpoint-{n}") for n in (20, 100)}
    (run / "adapter_config.json").touch()
    assert adapters(f"a={run}") == {"a": str(run)} | {f"a/{path.name}": str(path) for path in run.glob("*0")}
    assert [*adapters(str(run))] == ["lr_1e-4/checkpoint-20", "lr_1e-4/checkpoint-100", "lr_1e-4"]


@pytest.mark.parametrize("flag", ["--model", "--config", "--revision"])
def test_a_flag_that_is_given_twice_does_not_lose_a_value(flag):
    with pytest.raises(StartupError, match=f"{flag} is given twice, with different values"):
        read_config([flag, "one", f"{flag}=two"], {})
    assert read_config(["--model", "one", "--model", "one"], {}).model == "one"
