"""A real model whose next token depends on the last one alone, so every backend can run a script."""

from itertools import pairwise

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.devices import TINY
from tests.support.models.tokenizers import END_OF_TURN, EOS, SPECIALS, TURN, byte_level, sentencepiece, spell

CONTEXT = 96
LLAMA = "🦙".encode()
# Each script starts with the prompt's last letter. No token may be in two of them, except as the last.
SCRIPTS = {
    "unicode": [
        "1",
        "你",
        "好".encode()[:2],
        "好".encode()[2:] + b" ",
        LLAMA[:2],
        LLAMA[2:],
        " مَرْ",
        "حَبًا",
        EOS,
    ],
    "thai": ["2", "สวัส", "ดี", "ครับ", EOS],
    "json": ["3", '{"', 'a"', ":1", "}", EOS],
    "stray": ["4", "ok", b"\xff", b"\x80\x80", "so", b"\xe4\xbd", "on", EOS],
    "user": ["5", "Hi", "\nUs", "er", ": more", " and more", EOS],
    "the_end": ["6", "the", " E", "N", EOS],
    "special": ["7", "one", TURN, "two", EOS],
    "config_end": ["8", "by config", END_OF_TURN, "past it", EOS],
    "generation_end": ["9", "by generation", "<done>", EOS],
    "endless": ["0", "tick", "tock", "tick"],
    "poison": ["!", "fine", "<nan>"],
    "padded": ["&", " \n", " yes", "  ", "sir ", "\n\n", EOS],
    "spare": ["?", "real", EOS],
}
OPEN, CLOSE = "<think>", "</think>"
# As Qwen3's, it turns thinking off with an empty thought. The model answers at once after its ":".
THINKING_TEMPLATE = (
    "{{ mood }}{% for m in messages %}<|turn|>{{ m.role }}{{ ' ' + m.name if m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}<think></think>:{% endif %}{% endif %}"
)
SPARE_ROWS = 5
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}
MODEL_TYPE, _LAYERS = ("qwen3_5_text", HYBRID) if TINY == "hybrid" else ("llama", {"num_hidden_layers": 1})


def prompt_for(script):
    return "go " + SCRIPTS[script][0]


def _model(tokenizer, chains, rows):
    config = AutoConfig.for_model(
        MODEL_TYPE,
        vocab_size=rows,
        hidden_size=rows + rows % 2,
        intermediate_size=16,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=16,
        max_position_embeddings=CONTEXT,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **_LAYERS,
    )
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(rows, config.hidden_size))
    head = model.lm_head.weight.zero_()
    head[tokenizer.eos_token_id] = 1  # what follows a token that no script has
    for chain in chains:
        for before, after in pairwise(tokenizer.convert_tokens_to_ids(chain)):
            head[after, before] = 3
    return model


def save_scripted(folder):
    pieces = [piece for script in SCRIPTS.values() for piece in script if piece not in SPECIALS]
    tokenizer = byte_level(pieces)
    ids = tokenizer.convert_tokens_to_ids
    chains = [[piece if piece in SPECIALS else spell(piece) for piece in s] for s in SCRIPTS.values()]
    model = _model(tokenizer, chains, len(tokenizer) + SPARE_ROWS)
    model.model.embed_tokens.weight[ids("<nan>")] = torch.nan
    model.lm_head.weight[len(tokenizer) + 1, ids("?")] = 6  # a spare row that beats the script
    model.config.eos_token_id = ids(END_OF_TURN)
    model.generation_config.eos_token_id = [ids("<done>")]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_thinker(folder, thought, answer):
    """A model that gives every chat the same thought and answer, each a list of tokens."""
    tokenizer = byte_level([*thought, *answer], THINKING_TEMPLATE)
    tokenizer.add_tokens([OPEN, CLOSE])
    chains = [[spell("\n"), OPEN, *map(spell, thought), CLOSE, *map(spell, answer)], [":", spell(answer[0])]]
    _model(tokenizer, chains, len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_scripted_sentencepiece(folder):
    tokenizer = sentencepiece(["▁big", "▁world"])
    llama = [f"<0x{byte:02X}>" for byte in LLAMA]
    _model(tokenizer, [["o", "▁big", "▁world"], ["1", "▁", *llama]], len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
