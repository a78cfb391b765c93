"""The answers of plain transformers: float32, eager attention and its own `generate`."""

from dataclasses import dataclass

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

STORY = "The keeper wound the clock, fed the gulls and wrote the weather in a green notebook. "
INPUTS = [
    {"prompt": "Hello"},
    {"prompt": "def add(a, b):\n    return"},
    {"prompt": "مرحبا <tool>📦"},
    {"prompt": STORY * 2 + "One night"},
    {"messages": [{"role": "user", "content": "What is a lighthouse for?"}]},
    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": STORY}]},
]
NEW_TOKENS = 12


@dataclass(frozen=True)
class Answer:
    prompt_ids: list
    token_ids: list
    text: str
    logprobs: list
    least_gap: float  # between the two best logits, at any step

    def check(self, reply):
        assert list(reply.token_ids) == self.token_ids
        assert reply.text == self.text
        assert [entry.logprob for entry in reply.logprobs] == pytest.approx(self.logprobs, abs=3e-4)
        assert reply.summary.usage.prompt_tokens == len(self.prompt_ids)


class Reference:
    def __init__(self, source, model=None):
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        if model is None:
            seq2seq = AutoConfig.from_pretrained(source).is_encoder_decoder
            loader = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
            model = loader.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
        self.model = model

    def encode(self, prompt=None, messages=None):
        if messages is None:
            return self.tokenizer.encode(prompt)
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def answer(self, source, max_new_tokens=NEW_TOKENS, **settings):
        prompt_ids = self.encode(**source)
        prompt = torch.tensor([prompt_ids])
        output = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        token_ids = output.sequences[0, -len(output.logits) :].tolist()
        logprobs = torch.cat(output.logits).log_softmax(-1)[range(len(token_ids)), token_ids]
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        least_gap = -torch.cat(output.logits).topk(2).values.diff().max().item()
        return Answer(prompt_ids, token_ids, text, logprobs.tolist(), least_gap)

    def token_ids(self, source, **settings):
        """`generate`'s new tokens, with nothing but these settings over the checkpoint's own."""
        prompt = torch.tensor([self.encode(**source)])
        output = self.model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **settings)
        return output[0, 1 if self.model.config.is_encoder_decoder else prompt.shape[1] :].tolist()

    def logprobs(self, token_ids):
        with torch.inference_mode():
            return self.model(input_ids=torch.tensor([token_ids])).logits[0].log_softmax(-1)
