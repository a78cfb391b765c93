"""Plain transformers, used as well as a script can: batched, with a KV cache and only the logits it needs."""

import io
from collections.abc import Sequence
from functools import singledispatchmethod
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    DynamicCache,
)

from benchmarks.features.calls.generation import Batch, Complete, Describe, NextTurn
from benchmarks.features.calls.reading import Evaluate, PromptLogprobs, Score, Tokenize, TokenizeChat

# SmolLM2's own template shows no tools.
CHAT_TEMPLATE = Path(__file__).with_name("tools.jinja")
_BATCH = 32


def _logprobs(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return logits.gather(-1, ids[..., None])[..., 0] - logits.logsumexp(-1)


class Pictures:
    def __init__(self, model: str, _: Path) -> None:
        self._processor: Any = AutoProcessor.from_pretrained(model)
        self._model: Any = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)

    @torch.inference_mode()
    def __call__(self, calls: Sequence[Describe]) -> list[str]:
        [call] = calls
        images = [{"type": "image", "image": Image.open(io.BytesIO(each))} for each in call.pictures]
        chat = [{"role": "user", "content": [*images, {"type": "text", "text": call.question}]}]
        inputs = self._processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        reply = self._model.generate(**inputs, **call.lengths)[0, -call.new_tokens :]
        return [self._processor.decode(reply, skip_special_tokens=True).strip()]


class Decoder:
    def __init__(self, model: str, _: Path) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model, chat_template=CHAT_TEMPLATE.read_text())
        self._model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._chat_cache: Any = DynamicCache()
        self._chat_ids: list[int] = []  # the tokens in that cache

    @torch.inference_mode()
    def __call__(self, calls: Sequence[Any]) -> list[Any]:
        return [self._answer(call) for call in calls]

    @singledispatchmethod
    def _answer(self, call: object) -> Any:
        raise TypeError(call)

    @_answer.register
    def _tokenize(self, call: Tokenize) -> Any:
        return self._tokenizer.encode(call.prompt, verbose=False)

    @_answer.register
    def _tokenize_chat(self, call: TokenizeChat) -> Any:
        return self._tokenizer.apply_chat_template(
            call.messages, tools=call.tools, add_generation_prompt=True, return_dict=False
        )

    @_answer.register
    def _prompt_logprobs(self, call: PromptLogprobs) -> Any:
        ids = self._tokenizer.encode(call.prompt, return_tensors="pt")
        return _logprobs(self._model(ids[:, :-1], use_cache=False).logits, ids[:, 1:])[0].tolist()

    @_answer.register
    def _score(self, call: Score) -> Any:
        """Computes the prompt once, and the candidates as a batch on copies of its cache."""
        prompt = self._model(self._tokenizer.encode(call.prompt, return_tensors="pt"), logits_to_keep=1)
        prompt.past_key_values.batch_repeat_interleave(len(call.candidates))
        candidates = self._padded(call.candidates, "right")
        ids, logits = candidates.input_ids, prompt.logits.expand(len(call.candidates), -1, -1)
        if ids.shape[1] > 1:
            later = self._model(ids[:, :-1], past_key_values=prompt.past_key_values).logits
            logits = torch.cat([logits, later], 1)
        return (_logprobs(logits, ids) * candidates.attention_mask).sum(1).tolist()

    @_answer.register
    def _complete(self, call: Complete) -> Any:
        return self._generate([call.prompt], **call.lengths)[0]

    @_answer.register
    def _batch(self, call: Batch) -> Any:
        return self._generate(call.prompts, **call.lengths)

    @_answer.register
    def _next_turn(self, call: NextTurn) -> Any:
        ids = self._answer(TokenizeChat(call.messages, call.tools))
        pairs = zip(ids[:-1], self._chat_ids, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if stale := self._chat_cache.get_seq_length() - shared:
            self._chat_cache.crop(-stale)
        self._chat_ids = ids
        output = self._model.generate(torch.tensor([ids]), past_key_values=self._chat_cache, **call.lengths)
        return self._tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True).strip()

    @_answer.register
    def _evaluate(self, call: Evaluate) -> Any:
        prompts, golds = map(list, zip(*call.examples, strict=True))
        ended = [gold + self._tokenizer.eos_token for gold in golds]
        loss, tokens = 0.0, 0
        for start in range(0, len(prompts), _BATCH):
            before = self._padded(prompts[start : start + _BATCH], "left")
            gold = self._padded(ended[start : start + _BATCH], "right")
            ids, mask = (
                torch.cat([before[name], gold[name]], 1)[:, :-1] for name in ("input_ids", "attention_mask")
            )
            logits = self._model(ids, mask, logits_to_keep=gold.input_ids.shape[1], use_cache=False).logits
            loss -= float((_logprobs(logits, gold.input_ids) * gold.attention_mask).sum())
            tokens += int(gold.attention_mask.sum())
        replies = self._generate(prompts, max_new_tokens=call.new_tokens)
        matches = sum(reply == gold.strip() for reply, gold in zip(replies, golds, strict=True))
        return [loss / tokens, matches / len(golds)]

    def _padded(self, texts: list[str], side: str) -> Any:
        return self._tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")

    def _generate(self, prompts: list[str], **lengths: int) -> list[str]:
        replies = []
        for start in range(0, len(prompts), _BATCH):
            inputs = self._padded(prompts[start : start + _BATCH], "left")
            output = self._model.generate(**inputs, **lengths)[:, inputs.input_ids.shape[1] :]
            replies += self._tokenizer.batch_decode(output, skip_special_tokens=True)
        return [reply.strip() for reply in replies]
