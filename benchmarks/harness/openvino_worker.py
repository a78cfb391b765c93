"""Runs OpenVINO GenAI in the peers' own environment: a JSON burst in, each token's seconds out."""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai


def _whole(pipeline: Any, inputs: list[Any], config: Any) -> list[list[float]]:
    """Its fastest way, which tells only when the last token came."""
    started = time.perf_counter()
    results = pipeline.generate(inputs, [config] * len(inputs))
    seconds = time.perf_counter() - started
    return [[seconds] * len(result.m_generation_ids[0]) for result in results]


def _stepped(pipeline: Any, inputs: list[Any], config: Any) -> list[list[float]]:
    started = time.perf_counter()
    handles = [pipeline.add_request(number, ids, config) for number, ids in enumerate(inputs)]
    times: list[list[float]] = [[] for _ in handles]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter() - started
        for handle, seen in zip(handles, times, strict=True):
            while handle.can_read():
                seen += [now] * sum(len(output.generated_ids) for output in handle.read().values())
    return times


def main() -> None:
    folder, mode = sys.argv[1:]
    run = {"whole": _whole, "stepped": _stepped}[mode]
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    scheduler.max_num_batched_tokens = 512
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
    for line in sys.stdin:
        prompts, new_tokens = json.loads(line)
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        print(json.dumps(run(pipeline, inputs, config) if inputs else []), flush=True)


if __name__ == "__main__":
    main()
