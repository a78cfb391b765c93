"""Beam search by transformers' `generate`: for decoders, and as the reference for the engine's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from tokenwire_server.decoding.beams import Beam
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.decoding.sampler import ending_ids
from tokenwire_server.decoding.sampler_io import Logits, SamplerOutput

_Reply = tuple[int, ...]


@dataclass(slots=True)
class _Node:
    """A token in the tree of all candidates. It keeps its logprobs, since any of them may turn out best."""

    output: SamplerOutput
    children: dict[int, "_Node"] = field(default_factory=dict)


class ReferenceSearch:
    def __init__(self, job: GenerationJob) -> None:
        self._job = job
        self._root = _Node(SamplerOutput(0))
        self._start = 0  # of the reply, in `generate`'s sequences
        self._beams = {_Reply(): (Beam.first(job), self._root)}
        self._logprobs: dict[_Reply, Logits] = {}

    def run(self, generate: Callable[..., Any]) -> list[SamplerOutput]:
        """The tokens of the best beam. `generate` is the model's, with its inputs bound."""
        request = self._job.request
        sampling = request.sampling
        end_ids = sorted(ending_ids(sampling, self._job.vocabulary))
        settings = GenerationConfig(
            max_new_tokens=request.token_limit,
            do_sample=False,
            use_cache=True,
            num_beams=sampling.num_beams,
            length_penalty=sampling.length_penalty,
            early_stopping=sampling.early_stopping or ("never" if request.rules.never_stops_early else False),
            renormalize_logits=request.rules.renormalize,
            eos_token_id=end_ids or None,
            pad_token_id=min(end_ids, default=None),
        )
        sequences = generate(
            generation_config=settings,
            logits_processor=LogitsProcessorList([self._edit]),
            stopping_criteria=StoppingCriteriaList([self._extend]),
        )
        node, outputs = self._root, []
        for token_id in self._replies(sequences)[0]:
            node = node.children[token_id]
            outputs.append(node.output)
        return outputs

    def _replies(self, sequences: torch.Tensor) -> list[_Reply]:
        return [*map(tuple, sequences[:, self._start :].tolist())]

    def _edit(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor. In beam search, `scores` are logprobs."""
        self._start = self._start or input_ids.shape[1]
        rows = [*zip(self._replies(input_ids), scores.float().cpu().numpy(), strict=True)]
        self._logprobs = dict(rows)
        edited = np.stack([self._beams[reply][0].scores(row) for reply, row in rows])
        return torch.from_numpy(edited).to(scores)

    def _extend(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        """A stopping criterion, which sees all of a step's candidates before the best of them go on."""
        replies, beams = self._replies(input_ids), {}
        for reply in dict.fromkeys(replies):
            parent, node = self._beams[reply[:-1]]
            beam = parent.after(reply[-1], self._logprobs[reply[:-1]])
            beams[reply] = beam, node.children.setdefault(reply[-1], _Node(beam.outputs[-1]))
        self._beams = beams
        ended = [self._job.over or beams[reply][0].has_stop for reply in replies]
        return torch.tensor(ended, device=input_ids.device)
