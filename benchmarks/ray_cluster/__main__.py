"""Measures Ray Data on one node and on two, and what Ray Serve's proxy costs beside direct gRPC."""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve

import tokenwire
import tokenwire.ray
from benchmarks.harness.results import markdown
from benchmarks.ray_cluster.nodes import Cluster, cluster

_WORDS = (Path(__file__).parents[1] / "text.txt").read_text(encoding="utf-8").split()
_SETTINGS: dict[str, Any] = {"quantize": "int8", "speculation": "off"}
_OPTIONS: dict[str, Any] = {"max_new_tokens": 16, "ignore_eos": True, "top_logprobs": 0}
_BATCH_ROWS, _GRPC_PORT, _ROUNDS = 250, 9000, 5


def _prompts(count: int, seed: int) -> list[str]:
    draw = random.Random(seed)
    return [" ".join(draw.choices(_WORDS, k=12)) for _ in range(count)]


def _on_nodes(model: str, prompts: list[str], nodes: int) -> tuple[float, list[Any]]:
    """The seconds of a whole job, with the start of its servers, and each row's tokens and logprobs."""
    rows = [{"id": number, "prompt": prompt} for number, prompt in enumerate(prompts)]
    data, started = (
        ray.data.from_items(rows, override_num_blocks=len(rows) // _BATCH_ROWS),
        time.perf_counter(),
    )
    done = data.map_batches(
        tokenwire.ray.Generator,
        fn_constructor_kwargs={"model": model, "settings": _SETTINGS, "raw": True, **_OPTIONS},
        compute=ray.data.ActorPoolStrategy(size=nodes),
        num_cpus=1,
        batch_size=_BATCH_ROWS,
        batch_format="pyarrow",
    ).materialize()
    seconds, results = time.perf_counter() - started, sorted(done.take_all(), key=lambda row: row["id"])
    return seconds, [[(each["token_id"], each["logprob"]) for each in row["logprobs"]] for row in results]


def _data_rows(model: str, count: int, nodes: Cluster) -> Iterator[list[str]]:
    prompts = _prompts(count, 0)
    with tokenwire.serve(model, threads=1, **_SETTINGS) as client:
        started, replies = time.perf_counter(), client.generate_many(prompts, **_OPTIONS)
        times = {"one server without Ray, once it is ready": time.perf_counter() - started}
    expected = [[(each.token_id, each.logprob) for each in reply.logprobs] for reply in replies]
    times["one node"], alone = _on_nodes(model, prompts, 1)
    with nodes.second_node():
        times["two nodes"], together = _on_nodes(model, prompts, 2)
    if not expected == alone == together:
        raise SystemExit("Ray Data changed a reply")
    yield [f"{count:,} rows", "seconds", "speed over one node"]
    yield from ([name, f"{each:.1f}", f"{times['one node'] / each:.2f}x"] for name, each in times.items())


def _burst(client: tokenwire.Client, prompts: list[str]) -> tuple[float, float]:
    """The median milliseconds to a first token, and the tokens a second."""

    def first_token(prompt: str) -> float:
        sent, stream = time.perf_counter(), client.stream(prompt, max_new_tokens=64, ignore_eos=True)
        return next(iter([time.perf_counter() for _ in stream])) - sent

    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        waits = list(pool.map(first_token, prompts))
    return 1000 * statistics.median(waits), 64 * len(prompts) / (time.perf_counter() - started)


def _serve_rows(model: str, spare_core: int, keys: Path) -> Iterator[list[str]]:
    """The model gets one core. The callers, the front end and all of Ray share the other."""
    keys.write_text("a-key")
    serve.start(grpc_options={"port": _GRPC_PORT, "grpc_servicer_functions": tokenwire.ray.GRPC_SERVICERS})
    serve.run(
        tokenwire.ray.deployment(model, api_key_file=keys, autoscaling={"max_replicas": 1}, **_SETTINGS)
    )
    with (
        tokenwire.serve(model, threads=1, max_running=16, **_SETTINGS) as direct,
        tokenwire.Client(f"127.0.0.1:{_GRPC_PORT}", api_key="a-key") as proxied,
    ):
        for engine in psutil.process_iter(["cmdline"]):  # scripts/isolate shows only our own
            if "tokenwire_server.engine_main" in (engine.info["cmdline"] or ()):
                for thread in engine.threads():
                    os.sched_setaffinity(thread.id, [spare_core])
        yield ["streams", "first token, ms: direct", "Ray Serve", "tokens/s: direct", "Ray Serve"]
        for streams in (1, 16):
            rounds = [
                [_burst(client, _prompts(streams, 100 * streams + turn)) for client in (direct, proxied)]
                for turn in range(1 + _ROUNDS)
            ][1:]
            medians = (
                statistics.median(each[side][at] for each in rounds) for at in (0, 1) for side in (0, 1)
            )
            yield [str(streams), *(f"{median:.0f}" for median in medians)]
    serve.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--parts", nargs="+", choices=["data", "serve"], default=["data", "serve"])
    options = parser.parse_args()
    with cluster() as nodes, tempfile.TemporaryDirectory() as folder:
        if "data" in options.parts:
            print(markdown([*_data_rows(options.model, options.rows, nodes)]), end="\n\n", flush=True)
        if "serve" in options.parts:
            print(markdown([*_serve_rows(options.model, nodes.spare_core, Path(folder, "keys"))]))


if __name__ == "__main__":
    main()
