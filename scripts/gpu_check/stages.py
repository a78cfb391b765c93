"""Runs stages one after another, each within a time limit, and writes each result as it comes."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

STAGE_SECONDS, TOTAL_SECONDS = 8 * 60, 20 * 60
PASSED = "passed"


@dataclass(frozen=True)
class Stage:
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


def run_stages(
    stages: Mapping[str, Stage],
    folder: Path,
    stage_seconds: float = STAGE_SECONDS,
    total_seconds: float = TOTAL_SECONDS,
) -> dict[str, str]:
    """Each stage's outcome. A failure does not stop the others, since time on a card is scarce."""
    folder.mkdir(parents=True, exist_ok=True)
    outcomes, deadline = {}, time.monotonic() + total_seconds
    for name, stage in stages.items():
        started = time.monotonic()
        limit = min(stage_seconds, deadline - started)
        outcomes[name] = (
            _run(stage, folder / f"{name}.log", limit) if limit > 0 else "FAILED: no time was left"
        )
        line = f"{name}: {outcomes[name]} ({time.monotonic() - started:.0f} s)"
        print(f"\n== {line}\n", flush=True)
        with (folder / "summary.txt").open("a") as summary:
            print(line, file=summary)
    return outcomes


def _run(stage: Stage, log_path: Path, limit: float) -> str:
    process = subprocess.Popen(
        stage.command,
        env=os.environ | {"PYTHONUNBUFFERED": "1", **stage.variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    )

    def copy_output() -> None:
        with log_path.open("w", buffering=1) as log:
            for line in process.stdout or ():
                log.write(line)
                print(line, end="", flush=True)

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    try:
        status = process.wait(limit)
        return f"FAILED with status {status}" if status else PASSED
    except subprocess.TimeoutExpired:
        return "FAILED: it ran out of time"
    finally:
        with suppress(ProcessLookupError):  # a server that the stage left would keep the card's memory
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copier.join()
