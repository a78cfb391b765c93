"""A real GPT-2 whose next token depends on the position alone, so it can recite any template's replies.

It writes a reply only after a prompt of the expected length.
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support.templates import end_ids


@torch.no_grad()
def save_reciter(folder, tokenizer, turns):
    """Each turn is a prompt's tokens and the text of its reply."""
    replies = [
        (len(turn.prompt) - 1, tokenizer.encode(turn.text, add_special_tokens=False)) for turn in turns
    ]
    script = {start + offset: token for start, reply in replies for offset, token in enumerate(reply)}
    assert len(script) == sum(len(reply) for _, reply in replies), "two replies overlap"
    size, positions = len(tokenizer), max(script) + 64
    shape = {"n_embd": size + size % 2, "n_layer": 1, "n_head": 1, "n_inner": 8, "n_positions": positions}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": end_ids(tokenizer)}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=size, tie_word_embeddings=False, **shape, **ends))
    for parameter in model.parameters():
        parameter.zero_()
    model.transformer.ln_f.weight.fill_(1)
    model.lm_head.weight.fill_diagonal_(1)
    tokens = [script.get(position, tokenizer.eos_token_id) for position in range(positions)]
    model.transformer.wpe.weight[range(positions), tokens] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
