"""Runs OpenVINO GenAI in the peers' own environment: a JSON burst in, each token's seconds out."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai


def main() -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    scheduler.max_num_batched_tokens = 512
    pipeline = openvino_genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU")
    for line in sys.stdin:
        prompts, new_tokens = json.loads(line)
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        started = time.perf_counter()
        handles = [pipeline.add_request(number, ids, config) for number, ids in enumerate(inputs)]
        times: list[list[float]] = [[] for _ in handles]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            now = time.perf_counter() - started
            for handle, seen in zip(handles, times, strict=True):
                while handle.can_read():
                    seen += [now] * sum(len(output.generated_ids) for output in handle.read().values())
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
