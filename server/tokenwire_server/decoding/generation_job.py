"""A job that generates a reply: its sampler, its detokenizer and its reply parser."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenwire_server.api.errors import NonFiniteLogitsError
from tokenwire_server.api.reply import Chunk, FinishReason, Summary, Timings, TokenLogprob, Usage
from tokenwire_server.api.request import Request
from tokenwire_server.decoding.completion import Completion, Trimmer
from tokenwire_server.decoding.host_sampling import is_finite, logprobs_of
from tokenwire_server.decoding.job import Deliver, Job
from tokenwire_server.decoding.reply_parser import ReplyParser
from tokenwire_server.decoding.sampler import Guide, Sampler
from tokenwire_server.decoding.sampler_io import Logits, SamplerOutput, TopLogprobs
from tokenwire_server.decoding.stops import AnswerStopScanner
from tokenwire_server.decoding.thought import ThoughtGuide
from tokenwire_server.prompts.vocabulary import Vocabulary


class SampledToken(NamedTuple):
    token_id: int
    logprob: TokenLogprob | None


class GenerationJob(Job):
    """A backend calls `advance` and `accept` for each sampled token, and emits the chunk that it gets."""

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        deliver: Deliver,
        decoder_start_id: int | None = None,
        guide: Guide | None = None,
        parser: ReplyParser | None = None,
    ) -> None:
        super().__init__(request, deliver)
        self.vocabulary, self.decoder_start_id = vocabulary, decoder_start_id
        # An encoder-decoder model's reply is a text of its own, and its penalties do not see the prompt.
        history = request.prompt_ids
        if decoder_start_id is not None:
            history = [decoder_start_id] if decoder_start_id in vocabulary else []
        self._thought = guide if isinstance(guide, ThoughtGuide) else None
        # A guide that only counts reasoning tokens bypasses the sampler, which any guide would slow down.
        self._counter = self._thought if parser and self._thought and not self._thought.steers else None
        guide = None if self._counter else guide
        self.sampler = Sampler(
            request.sampling,
            request.seed,
            history,
            vocabulary,
            request.rules,
            guide,
            request.output.top_logprobs,
            request.prompt_ids,
            request.token_limit,
            request.output.processed_logprobs,
        )
        shown, stops = (parser.markers, parser.stop_scanner(request.sampling.stop)) if parser else ((), None)
        self._completion = Completion(request, vocabulary, decoder_start_id is None, shown, stops)
        self.stops_skip_thought = isinstance(stops, AnswerStopScanner)
        self._parser = parser
        self.guide = guide
        self._echo = ""
        if request.output.echo_prompt:
            self._echo = vocabulary.decode(request.prompt_ids, request.output.skip_special_tokens)
        self._trimmer = Trimmer() if request.output.strip else None
        self._first_token: float | None = None
        self.scored_prompt_tokens = 0
        self.scoring_prompt = request.output.prompt_logprobs
        self._token_limit = request.token_limit

    @property
    def has_slow_masks(self) -> bool:
        """Whether the next grammar mask should be computed ahead, by `next_input` on another thread."""
        return bool(self.guide and self.guide.is_slow)

    @property
    def tokens_left(self) -> int:
        return self._token_limit - self.sampler.sampled

    def score_prompt(self, rows: Logits, position: int) -> Chunk:
        prompt_ids = self.request.prompt_ids
        entries = []
        if self.scored_prompt_tokens == 0:
            entries.append(TokenLogprob(prompt_ids[0], None, self.vocabulary.bytes_of(prompt_ids[0])))
        top, size, gaps = self.request.output.top_logprobs or 0, self.vocabulary.size, self.vocabulary.gaps
        for index in range(max(1, self.scored_prompt_tokens), min(position + len(rows) + 1, len(prompt_ids))):
            row, token_id = rows[index - 1 - position], prompt_ids[index]
            if not is_finite(row):
                raise NonFiniteLogitsError
            entries.append(self._entry(token_id, *logprobs_of(row, token_id, top, size, gaps)))
        self.scored_prompt_tokens += len(entries)
        self.scoring_prompt = self.scored_prompt_tokens < len(prompt_ids)
        return Chunk(prompt_logprobs=[self._completion.with_offset(e, in_prompt=True) for e in entries])

    def advance(self, output: SamplerOutput) -> SampledToken:
        """Move the penalties and the grammar past a token. `accept` then adds it to the reply."""
        token_id = self.sampler.advance(output)
        if self.request.output.top_logprobs is None:
            return SampledToken(token_id, None)
        return SampledToken(token_id, self._entry(token_id, output.logprob, output.top))

    def _entry(self, token_id: int, logprob: float, top: TopLogprobs) -> TokenLogprob:
        bytes_of = self.vocabulary.bytes_of
        others = tuple(TokenLogprob(other, value, bytes_of(other)) for other, value in top)
        return TokenLogprob(token_id, logprob, bytes_of(token_id), others)

    def accept(self, token: SampledToken) -> Chunk:
        """Append a sampled token to the reply, and return its chunk."""
        if self._first_token is None:
            self._first_token = time.monotonic()
        if self.request.prompt_only:
            self.over = True
            return Chunk(self._echo, summary=self._summary(FinishReason.MAX_TOKENS))
        text, reason = self._completion.add(token.token_id), self._completion.finish_reason
        if parser := self._parser:
            chunk = parser.feed(text, None if reason is None else self._completion.end_token)
            if parser.satisfied or (
                parser.has_read_a_call and reason in (FinishReason.EOS, FinishReason.STOP)
            ):
                reason = FinishReason.TOOL_CALL
            if self._counter:
                self._counter.advance(token.token_id)
            if parser.is_done:
                self._parser = None
        else:
            chunk = Chunk(text)
        text, self._echo = self._echo + chunk.text, ""
        chunk.text = self._trimmer.feed(text) if self._trimmer else text
        chunk.token_ids = [token.token_id]
        if token.logprob is not None:
            chunk.logprobs = [self._completion.with_offset(token.logprob)]
        if reason is not None:
            chunk.summary, self.over = self._summary(reason), True
        return chunk

    def accept_all(self, outputs: Iterable[SamplerOutput]) -> Iterator[Chunk]:
        """The chunks of a whole reply, such as a search's best beam."""
        for output in outputs:
            if not self.over:
                yield self.accept(self.advance(output))
        if not self.over:
            raise RuntimeError("the search returned before the reply ended")

    def _summary(self, reason: FinishReason) -> Summary:
        request, arrival = self.request, self.request.envelope.arrival
        now, length = time.monotonic(), self._completion.length
        if reason is FinishReason.EOS and request.rules.last is not None and length == self._token_limit:
            # The end token was forced, so the limit has cut the reply.
            at_most = length == request.sampling.max_new_tokens
            reason = FinishReason.MAX_TOKENS if at_most else FinishReason.CONTEXT_FULL
        return Summary(
            finish_reason=reason,
            fingerprint=request.fingerprint,
            matched_stop=self._completion.matched_stop,
            usage=Usage(
                prompt_tokens=len(request.prompt_ids),
                completion_tokens=length,
                cached_prompt_tokens=self.cached_tokens,
                truncated_prompt_tokens=request.truncated_tokens,
                reasoning_tokens=min(self._thought.reasoning_tokens, length) if self._thought else 0,
            ),
            seed=request.seed,
            request_id=request.envelope.request_id,
            overridden=list(request.overridden),
            timings=Timings(
                queue_seconds=(self.started or now) - arrival,
                first_token_seconds=(self._first_token or now) - arrival,
                total_seconds=now - arrival,
            ),
        )
