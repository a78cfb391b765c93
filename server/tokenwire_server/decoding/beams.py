"""Beam search, as transformers does it. A fork of the job's sampler edits each beam's scores."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tokenwire_server.api.errors import NonFiniteLogitsError
from tokenwire_server.api.limits import MAX_STOP_BYTES
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.decoding.host_sampling import edited, is_finite, log_softmax, sample, top_indices
from tokenwire_server.decoding.sampler import Sampler, ending_ids
from tokenwire_server.decoding.sampler_io import Logits, SamplerInput, SamplerOutput


@dataclass(slots=True)
class Beam:
    """One candidate reply. It keeps its tokens' logprobs, since any candidate may turn out best."""

    job: GenerationJob
    sampler: Sampler
    outputs: tuple[SamplerOutput, ...] = ()
    _inputs: SamplerInput = field(init=False)

    @classmethod
    def first(cls, job: GenerationJob) -> Self:
        return cls(job, job.sampler.fork())

    def scores(self, logprobs: Logits) -> Logits:
        """The next token's logprobs after the penalties and the bans. Call it before `after`."""
        if not is_finite(logprobs):
            raise NonFiniteLogitsError
        self._inputs = inputs = self.sampler.next_input()
        scores = np.full_like(logprobs, -np.inf)
        if inputs.forced is None:
            scores[: inputs.size] = edited(logprobs, inputs)
        else:
            scores[inputs.forced] = 0
        return scores

    def after(self, token_id: int, logprobs: Logits) -> "Beam":
        output, sampler = sample(logprobs, replace(self._inputs, forced=token_id)), self.sampler.fork()
        sampler.advance(output)
        return Beam(self.job, sampler, (*self.outputs, output))

    @property
    def has_stop(self) -> bool:
        """Whether the job is sure to find a stop string. One that this misses still cuts the best beam."""
        stops, vocabulary = self.job.request.sampling.stop, self.job.vocabulary
        if not stops or self.job.stops_skip_thought:
            return False
        text = b""
        for token_id, *_ in self.outputs[-MAX_STOP_BYTES:]:
            is_text = token_id in vocabulary and token_id not in vocabulary.special_ids
            text = text + vocabulary.bytes_of(token_id) if is_text else b""
        # The space that starts an encoder-decoder model's reply is not part of its text.
        text = text if self.job.decoder_start_id is None else text.removeprefix(b" ")
        return any(stop.encode() in text for stop in stops)


class BeamSearch:
    """A search that the engine takes step by step. Scores are float32, so that they round as in transformers.

    The tokens that it has asked to compute form a tree, whose root is the decoder's start token.
    """

    def __init__(self, job: GenerationJob) -> None:
        self._request, self._sampling = job.request, job.request.sampling
        self._end_ids = ending_ids(self._sampling, job.vocabulary)
        self.beams = [Beam.first(job)]  # best first; empty once the search has ended
        self.parents = [-1]  # of each token of the tree. The last are those of `beams`
        self._totals = [np.float32(0)]  # the summed scores of `beams`
        self._finished: list[tuple[np.float32, Beam]] = []  # best first, by score with the length penalty

    @property
    def best(self) -> Beam:
        return self._finished[0][1]

    def step(self, logits: Logits) -> list[int]:
        """Take a row of logits for each beam, and return the last token of each beam that goes on."""
        width, length = self._sampling.num_beams, len(self.beams[0].outputs) + 1
        logprobs = [*map(log_softmax, logits)]
        beams, totals, parents = list[Beam](), list[np.float32](), list[int]()
        for rank, (total, index, token_id) in enumerate(self._candidates(logprobs)):
            if len(beams) == width:
                break
            beam = self.beams[index].after(token_id, logprobs[index])
            if not (token_id in self._end_ids or length == self._request.token_limit or beam.has_stop):
                beams.append(beam)
                totals.append(total)
                parents.append(len(self.parents) - len(self.beams) + index)
            elif rank < width:
                self._finished.append((self._penalized(total, length), beam))
        self._finished = sorted(self._finished, key=lambda pair: -pair[0])[:width]
        if not (beams and self._may_improve(totals[0], length)):
            beams, parents = [], []
        self.beams, self._totals = beams, totals
        self.parents += parents
        return [beam.outputs[-1].token_id for beam in beams]

    def _candidates(self, logprobs: list[Logits]) -> list[tuple[np.float32, int, int]]:
        """The best continuations, as total, beam and token. Enough remain even if every end token is in."""
        count, found = max(2, 1 + len(self._end_ids)) * self._sampling.num_beams, []
        for index, (beam, total, row) in enumerate(zip(self.beams, self._totals, logprobs, strict=True)):
            scores = beam.scores(row)
            scores = log_softmax(scores) if self._request.rules.renormalize else scores
            best = top_indices(scores, min(count, scores.size))
            found += [
                (total + scores[token], index, token) for token in best[scores[best] > -np.inf].tolist()
            ]
        return sorted(found, key=lambda candidate: -candidate[0])[:count]

    def _may_improve(self, best_total: np.float32, length: int) -> bool:
        """transformers' guess at whether the best running beam can still beat a finished one."""
        if len(self._finished) < self._sampling.num_beams:
            return True
        if self._sampling.early_stopping:
            return False
        if self._request.rules.never_stops_early and self._sampling.length_penalty > 0:
            length = self._request.token_limit
        return bool(self._penalized(best_total, length) > self._finished[-1][0])

    def _penalized(self, total: np.float32, length: int) -> np.float32:
        return total / np.float32(length**self._sampling.length_penalty)
