"""The GRPO run of examples/grpo.py. At each step, TRL's own `generate` answers the same prompts too."""

import argparse
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch

import tokenwire
import tokenwire.trl
from benchmarks.harness.results import markdown
from examples.grpo import DTYPE, MODEL, trainer_with


@dataclass
class Timed:
    seconds: float
    tokens: int


class Contest:
    """A `rollout_func` that times both ways on the same weights. The trainer learns from tokenwire's."""

    def __init__(self, client: tokenwire.Client) -> None:
        self._rollouts = tokenwire.trl.rollout_func(client)
        self.ours: list[Timed] = []
        self.theirs: list[Timed] = []
        self.distances: list[float] = []

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        start = time.perf_counter()
        output = self._rollouts(prompts, trainer)
        middle = time.perf_counter()
        # What the trainer calls when it has no rollout_func.
        own, *_ = trainer._generate_single_turn(*trainer._tokenize_prompts(prompts), trainer.num_generations)
        self.theirs.append(Timed(time.perf_counter() - middle, sum(map(len, own))))
        self.ours.append(Timed(middle - start, sum(map(len, output["completion_ids"]))))
        self.distances.append(logprob_distance(trainer, output))
        return output


@torch.no_grad()
def logprob_distance(trainer: Any, output: dict[str, Any]) -> float:
    """The largest difference between a rollout's logprob and the one that the trainer's loss would use."""
    distance = 0.0
    for prompt, completion, logprobs in zip(
        output["prompt_ids"], output["completion_ids"], output["logprobs"], strict=True
    ):
        ids = torch.tensor([prompt + completion], device=trainer.accelerator.device)
        theirs, *_ = trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, torch.ones_like(ids), len(completion)
        )
        distance = max(distance, (theirs[0].cpu() - torch.tensor(logprobs)).abs().max().item())
    return distance


def report(contest: Contest, rewards: list[float]) -> str:
    rows = [["step", "reward", "tokenwire s", "tokens", "generate s", "tokens", "logprobs' distance"]]
    steps = zip(rewards, contest.ours, contest.theirs, contest.distances, strict=True)
    for step, (reward, *both, distance) in enumerate(steps, 1):
        cells = [cell for each in both for cell in (f"{each.seconds:.2f}", str(each.tokens))]
        rows.append([str(step), f"{reward:.2f}", *cells, f"{distance:.1e}"])
    ours, theirs = (sum(each.seconds for each in side) for side in (contest.ours, contest.theirs))
    return f"{markdown(rows)}\n\nRollouts took {ours:.1f} s, and TRL's {theirs:.1f} s: {theirs / ours:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--dtype", default=DTYPE, help="the server's; the trainer's is float32")
    options = parser.parse_args()
    with (
        tokenwire.serve(options.model, dtype=options.dtype) as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        contest = Contest(client)
        trainer = trainer_with(
            contest, options.model, output_dir=folder, max_steps=options.steps, save_strategy="no"
        )
        trainer.train()
    print(report(contest, [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]))


if __name__ == "__main__":
    main()
