"""Runs OpenVINO GenAI in the peers' own environment: a JSON burst in, a JSON list of token counts out."""

import json
import sys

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
        results = pipeline.generate(inputs, [config] * len(prompts))
        print(json.dumps([len(result.m_generation_ids[0]) for result in results]), flush=True)


if __name__ == "__main__":
    main()
