"""`tokenwire reload` under load, with real processes."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tokenwire
from tests.support.metrics import scrape
from tests.support.models.runs import save_run
from tests.support.reloading import under_load
from tests.support.server import wait_until


def test_a_checkpoint_is_swapped_in_under_load_and_a_crash_while_loading_harms_nothing(checkpoints, tmp_path):
    old, new = save_run(checkpoints["llama"], tmp_path)
    with (
        under_load(old, new, "--http-listen", "127.0.0.1:0") as (server, client, swap),
        ThreadPoolExecutor(1) as pool,
    ):
        front, before = psutil.Process(server.process.pid), client.info().fingerprint
        (old_engine,) = front.children()
        crashing = pool.submit(client.reload, new.name)
        wait_until(lambda: len(front.children()) == 2)
        next(child for child in front.children() if child != old_engine).kill()
        with pytest.raises(tokenwire.TokenwireError, match="new engine process has ended by signal 9"):
            crashing.result()
        assert client.info().fingerprint == before

        cpu_seconds = scrape(server.http_address)["process_cpu_seconds_total"]
        swap(new.name)
        assert scrape(server.http_address)["process_cpu_seconds_total"] > cpu_seconds
