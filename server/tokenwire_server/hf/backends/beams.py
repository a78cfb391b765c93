"""Beam search by transformers' `generate`. A fork of the job's sampler edits each beam's scores."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from tokenwire_server.api.errors import NonFiniteLogitsError
from tokenwire_server.api.limits import MAX_STOP_BYTES
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.decoding.host_sampling import edited, is_finite, sample
from tokenwire_server.decoding.sampler import ending_ids
from tokenwire_server.decoding.sampler_io import Logits, SamplerInput, SamplerOutput

_Reply = tuple[int, ...]


@dataclass(slots=True)
class _Node:
    """A token in the tree of all candidates. It keeps its logprobs, since any of them may turn out best."""

    output: SamplerOutput
    children: dict[int, "_Node"] = field(default_factory=dict)


class BeamSearch:
    def __init__(self, job: GenerationJob) -> None:
        self._job = job
        self._root = _Node(SamplerOutput(0))
        self._start = 0  # of the reply, in `generate`'s sequences
        self._beams = {_Reply(): (job.sampler.fork(), self._root)}
        self._steps: dict[_Reply, tuple[Logits, SamplerInput]] = {}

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
        rows = scores.float().cpu().numpy()
        if not is_finite(rows):
            raise NonFiniteLogitsError
        results, self._steps = np.full_like(rows, -np.inf), {}
        for reply, row, result in zip(self._replies(input_ids), rows, results, strict=True):
            inputs = self._beams[reply][0].next_input()
            self._steps[reply] = row, inputs
            if inputs.forced is None:
                result[: inputs.size] = edited(row, inputs)
            else:
                result[inputs.forced] = 0
        return torch.from_numpy(results).to(scores)

    def _extend(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        """A stopping criterion, which sees all of a step's candidates before the best of them go on."""
        replies, beams = self._replies(input_ids), {}
        for reply in dict.fromkeys(replies):
            (parent, node), (row, inputs) = self._beams[reply[:-1]], self._steps[reply[:-1]]
            output, sampler = sample(row, replace(inputs, forced=reply[-1])), parent.fork()
            sampler.advance(output)
            beams[reply] = sampler, node.children.setdefault(reply[-1], _Node(output))
        self._beams = beams
        ended = [self._job.over or self._has_stop(reply) for reply in replies]
        return torch.tensor(ended, device=input_ids.device)

    def _has_stop(self, reply: _Reply) -> bool:
        """Whether the job is sure to find a stop string. One that this misses still cuts the best beam."""
        stops, vocabulary = self._job.request.sampling.stop, self._job.vocabulary
        if not stops or self._job.stops_skip_thought:
            return False
        text = b""
        for token_id in reply[-MAX_STOP_BYTES:]:
            is_text = token_id in vocabulary and token_id not in vocabulary.special_ids
            text = text + vocabulary.bytes_of(token_id) if is_text else b""
        # The space that starts an encoder-decoder model's reply is not part of its text.
        text = text if self._start > 1 else text.removeprefix(b" ")
        return any(stop.encode() in text for stop in stops)
