"""Runs `tokenwire eval` inside the test's process, and trains the runs that it is checked against."""

import json
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import tokenwire
from tests.support.models.runs import reload_flags
from tests.support.server import Server
from tokenwire._cli import main
from tokenwire_server.api.errors import StartupError


def training(folder, **settings):
    """The arguments of a short run that evaluates each checkpoint."""
    return {
        "output_dir": str(folder),
        "max_steps": 6,
        "save_steps": 3,
        "eval_steps": 3,
        "eval_strategy": "steps",
        "learning_rate": 0.03,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 64,  # with more batches, a trainer reports the mean of their means
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": [],
        "disable_tqdm": True,
    } | settings


def trained(trainer):
    """Trains, and returns the trainer's figures by the folder of each checkpoint."""
    trainer.train()
    entries = (entry for entry in trainer.state.log_history if "eval_loss" in entry)
    return {f"{trainer.args.output_dir}/checkpoint-{entry['step']}": entry for entry in entries}


def save_rows(folder, rows):
    (path := folder / "held-out.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def evaluate(path, *flags):
    """`started` has the model of each private server, which is a thread here: a process takes seconds."""
    started, running, out, err = [], [], StringIO(), StringIO()

    @contextmanager
    def serve(model, timeout, serve_base):
        assert not running, "memory must hold one model at a time"
        started.append(model)
        keys = {"api_key": None, "admin_key": "admin-secret"}
        try:
            server = Server(model, *reload_flags(path.parent), *["--serve-base"] * serve_base, **keys)
        except StartupError as error:
            raise tokenwire.StartupError(str(error)) from None
        with server:
            vars(server.client).update(keys, address=server.address)
            running.append(model)
            try:
                yield server.client
            finally:
                running.clear()

    with (
        patch.object(sys, "argv", ["tokenwire", "eval", *map(str, [path, *flags])]),
        patch.object(tokenwire, "serve", serve),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        status = main()
    assert not running
    report = json.loads(out.getvalue() or "null") if "--json" in flags else None
    return SimpleNamespace(
        status=status, stdout=out.getvalue(), stderr=err.getvalue(), report=report, started=started
    )


def figure(report, name):
    """A figure's value for each model that has it."""
    return {model["name"]: model[name]["value"] for model in report["models"] if model[name]}


def logged(history, name):
    return pytest.approx({folder: entry[name] for folder, entry in history.items()}, rel=1e-4)
