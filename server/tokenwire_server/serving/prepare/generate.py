"""Turns a raw request into a job: fills in defaults, tokenizes and truncates the prompt, and validates."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import ContextLengthError, DeadlineError, InvalidRequestError
from tokenwire_server.api.image_inputs import ImageReader, NoImages
from tokenwire_server.api.pooling import Pooling
from tokenwire_server.api.reply import Execution, Tokenized
from tokenwire_server.api.request import (
    Adapter,
    Envelope,
    Input,
    Output,
    RawRequest,
    Request,
    Sampling,
    TokenRules,
    Truncation,
)
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.constraints.either import any_of
from tokenwire_server.decoding.constraints.guide import GrammarCompiler
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.decoding.job import Deliver
from tokenwire_server.decoding.reply_format import ReplyFormat
from tokenwire_server.decoding.sampler import ending_ids
from tokenwire_server.prompts.chat.options import ChatOptions
from tokenwire_server.prompts.encoder import PromptEncoder, field_of
from tokenwire_server.prompts.vocabulary import Vocabulary
from tokenwire_server.serving.memory.buffers import MemoryAccount
from tokenwire_server.serving.prepare.image_encoding import ImagePreparer
from tokenwire_server.serving.prepare.sampling_defaults import SamplingDefaults

_TEXT_ONLY = NoImages("this model takes only text")


class RequestPreparer:
    """Prepares the requests of one model: the served one or a named adapter."""

    def __init__(
        self,
        prompts: PromptEncoder,
        reply_format: ReplyFormat,
        compiler: GrammarCompiler,
        vocabulary: Vocabulary,
        saved_sampling: Mapping[str, Any],
        rules: TokenRules,
        config: Config,
        execution: Execution,
        decoder_start_id: int | None,
        adapter: Adapter | None,
        fingerprint: str = "",
        pooling: Pooling | None = None,
        images: ImageReader = _TEXT_ONLY,
    ) -> None:
        self.images = images
        self.prompts = prompts
        self.pooling = pooling
        self.reply_format = reply_format
        self._chat_options = ChatOptions(config.defaults.chat, config.fixed.chat, prompts.template)
        self._compiler = compiler
        self.vocabulary = vocabulary
        self.fixed = config.fixed
        self._defaults = SamplingDefaults(saved_sampling, rules, config)
        self.default_sampling = self._defaults.sampling
        self.do_sample_temperature = self.default_sampling.temperature or rules.do_sample_temperature
        self._configured_output = {**config.defaults.output, **config.fixed.output}
        usual_output = Output(separate_reasoning=True, strip=config.strip)
        self.default_output = replace(usual_output, **self._configured_output)
        self.default_truncation = config.fixed.truncation or config.defaults.truncation or Truncation.REFUSE
        self.execution = execution
        self.decoder_start_id = decoder_start_id
        self._shares_context = decoder_start_id is None
        self._rules = rules
        self.adapter = adapter
        self.fingerprint = fingerprint
        self._check_tokens(self.default_sampling)
        for name, token_id in (("forced_bos_token_id", rules.first), ("forced_eos_token_id", rules.last)):
            vocabulary.check(name, () if token_id is None else [token_id])
        self._settle_beams(self.default_sampling, {"num_beams": self.default_sampling.num_beams})

    def tokenize(
        self, source: Input, envelope: Envelope, account: MemoryAccount, is_over: Callable[[], bool]
    ) -> Tokenized:
        images = ImagePreparer(self.images, envelope, account, is_over)
        return self._tokenized(self.prompts.encode(images.described(self.settled(source)[1])))

    def tokenize_bare(self, text: str) -> Tokenized:
        return self._tokenized(self.prompts.encode_bare(text))

    def tokenize_spans(self, text: str, add_special_tokens: bool) -> Tokenized:
        self.prompts.checked(text)
        token_ids, spans = self.prompts.texts.spans("prompt", text, add_special_tokens)
        self.vocabulary.check("prompt", token_ids)
        starts, ends = [start for start, _ in spans], [end for _, end in spans]
        return replace(self._tokenized(token_ids), token_starts=starts, token_ends=ends)

    def _tokenized(self, token_ids: list[int]) -> Tokenized:
        pieces = [self.vocabulary.bytes_of(token_id) for token_id in token_ids]
        return Tokenized(token_ids, self.vocabulary.decode(token_ids), pieces)

    def prepare(
        self,
        raw: RawRequest,
        deliver: Deliver,
        is_over: Callable[[], bool] = lambda: False,
        account: MemoryAccount | None = None,
    ) -> GenerationJob:
        """`is_over` says whether the call has ended, which stops slow work. `account` counts images."""
        if time.monotonic() >= raw.envelope.deadline:
            raise DeadlineError
        requested, overridden = raw.implied_options().without(self.fixed)
        sampling = self._defaults.under(requested.sampling, raw.api_defaults)
        self._check_tokens(sampling)
        output = replace(self.default_output, **requested.output)
        if requested.output.get("processed_logprobs") and output.top_logprobs is None:
            output = replace(output, top_logprobs=0)
        is_raw = not isinstance(raw.input, Chat)  # a raw completion is taken apart only on request
        if is_raw and "separate_reasoning" not in {**self._configured_output, **requested.output}:
            output = replace(output, separate_reasoning=False)
        truncation = requested.truncation or self.default_truncation
        if truncation is Truncation.KEEP_START and isinstance(raw.input, Chat):
            if requested.truncation:
                raise InvalidRequestError("truncation", "a chat must keep its last turn, so use KEEP_END")
            truncation = Truncation.REFUSE  # the deployment's default applies to raw prompts only

        source, prompt, overridden_in_chat = self.settled(raw.input)
        images = ImagePreparer(self.images, raw.envelope, account or MemoryAccount(), is_over)
        prompt = images.described(prompt)
        untruncated = self.prompts.encode(prompt)
        prompt_ids = self._fit(prompt, untruncated, truncation, sampling, raw.max_prompt_tokens)
        counted = len(prompt_ids) if self._shares_context else 1
        sampling = self._defaults.with_lengths(
            sampling, requested.sampling, isinstance(source, Chat), counted
        )
        room = self.execution.context_tokens - (len(prompt_ids) if self._shares_context else 0)
        if requested.sampling.get("min_new_tokens", 0) > room:
            raise InvalidRequestError(
                "sampling.min_new_tokens",
                f"{sampling.min_new_tokens} is more than the {room} tokens that the context has left",
            )
        if output.prompt_logprobs:
            self._check_scorable(len(prompt_ids))
        plan = self.reply_format.plan(
            source, prompt_ids, output, raw.constraint, sampling.max_reasoning_tokens, raw.streamed
        )
        grammar_field = plan.grammars[0].field if plan.grammars else ""
        sampling = self._settle_beams(sampling, requested.sampling, grammar_field)
        if sampling.num_beams > 1 and output.processed_logprobs and output.top_logprobs is not None:
            raise InvalidRequestError(
                "output.processed_logprobs", "must be false with beam search, which samples nothing"
            )
        guide = None
        if plan.grammars:
            for name in ("ignore_eos", "min_new_tokens"):
                if requested.sampling.get(name):
                    raise InvalidRequestError(
                        f"sampling.{name}",
                        f"cannot go with {grammar_field}, which decides where the reply may end",
                    )
            sampling = replace(sampling, ignore_eos=False, min_new_tokens=0)
            if raw.constraint:  # a default strip or echo would break the constrained format
                echo = {**requested.output, **self.fixed.output}.get("echo_prompt", False)
                output = replace(output, strip=False, echo_prompt=echo)
            guide = any_of(
                [self._compiler.compile(each, self.vocabulary, sampling, is_over) for each in plan.grammars]
            )

        request = Request(
            envelope=raw.envelope,
            prompt_ids=prompt_ids,
            sampling=sampling,
            output=output,
            # A random seed has 53 bits, so that a JavaScript client can send it back exactly.
            seed=secrets.randbits(53) if sampling.seed is None else sampling.seed,
            room=room,
            rules=self._rules,
            adapter=self.adapter,
            fingerprint=self.fingerprint,
            overridden=overridden + overridden_in_chat,
            truncated_tokens=len(untruncated) - len(prompt_ids),
            prompt_only=raw.prompt_only and "max_new_tokens" not in self.fixed.sampling,
            images=images.encoded(prompt, prompt_ids),  # last, since the vision tower is the slowest part
        )
        thought = self.reply_format.thought_guide(plan, output, guide)
        return GenerationJob(
            request, self.vocabulary, deliver, self.decoder_start_id, thought or guide, plan.parser
        )

    def warm_up_job(self, deliver: Deliver) -> GenerationJob:
        """A job of one prefill and one decode step, which ignores the [fixed] table."""
        token_id = next(i for i in range(self.vocabulary.size) if i in self.vocabulary)
        sampling = Sampling(max_new_tokens=2, temperature=1, ignore_eos=True)
        room, envelope = self.execution.context_tokens - 1, Envelope("warm-up")
        request = Request(envelope, [token_id], sampling, Output(), 0, room, self._rules, self.adapter)
        return GenerationJob(request, self.vocabulary, deliver, self.decoder_start_id)

    def settled(self, source: Input) -> tuple[Input, Input, list[str]]:
        """The checked input with its options filled in, the same to render, and what [fixed] overrode."""
        source = self.prompts.checked(source)
        if not isinstance(source, Chat):
            return source, source, []
        chat, overridden = self._chat_options.settle(source)
        return chat, self.reply_format.tools.prompted(chat), overridden

    def _settle_beams(
        self, sampling: Sampling, requested: Mapping[str, Any], grammar_field: str = ""
    ) -> Sampling:
        if sampling.num_beams > 1 and self.execution.backend != "generate" and self.decoder_start_id is None:
            raise InvalidRequestError(
                "sampling.num_beams", "must be 1: beam search needs a server with --backend generate"
            )
        return self._defaults.with_beams(sampling, requested, grammar_field)

    def _check_tokens(self, sampling: Sampling) -> None:
        vocabulary = self.vocabulary
        vocabulary.check("sampling.logit_bias", sampling.logit_bias)
        vocabulary.check("sampling.stop_token_ids", sampling.stop_token_ids)
        real_tokens = vocabulary.size - vocabulary.gaps.size
        if sampling.min_new_tokens and len(ending_ids(sampling, vocabulary)) == real_tokens:
            raise InvalidRequestError("sampling.min_new_tokens", "cannot be met: every token ends the reply")

    def _fit(
        self,
        source: Input,
        token_ids: list[int],
        truncation: Truncation,
        sampling: Sampling,
        limit: int | None,
    ) -> list[int]:
        context = self.execution.context_tokens
        truncating = truncation is not Truncation.REFUSE
        new_tokens = sampling.max_new_tokens if truncating else None
        budget = wanted = context
        if self._shares_context:
            # Without max_new_tokens, a prompt that cannot be cut any further may take from the reserve.
            budget -= new_tokens or 1
            wanted -= self._defaults.reserve(sampling, isinstance(source, Chat), context)
        target = min(wanted, limit or wanted)
        if truncating and len(token_ids) > target:
            token_ids = self.prompts.truncate(source, token_ids, target, truncation)
            if limit and limit < len(token_ids) <= budget:
                raise ContextLengthError(
                    field_of(source),
                    f"cannot be cut below {len(token_ids)} tokens, and {limit} were asked for",
                )
        if len(token_ids) <= budget:
            return token_ids
        if truncating:
            reply = f"max_new_tokens of {new_tokens}" if new_tokens else "a reply"
            problem = (
                f"cannot be cut below {len(token_ids)} tokens, which with {reply} "
                f"is more than the context of {context}"
            )
        else:
            problem = (
                f"has {len(token_ids)} tokens, and the context of {context} takes at most {budget}; "
                "shorten it or set truncation"
            )
        raise ContextLengthError(field_of(source), problem)

    def _check_scorable(self, prompt_tokens: int) -> None:
        limit = self.execution.max_prompt_logprobs
        if prompt_tokens > limit:
            problem = f"the prompt has {prompt_tokens} tokens, and the limit is {limit}"
            raise InvalidRequestError(
                "output.prompt_logprobs", problem if limit else "an encoder-decoder model has none"
            )
