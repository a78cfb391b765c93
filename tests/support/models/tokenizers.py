"""Small tokenizers of the two common families. Text is encoded byte by byte or letter by letter."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

BOS, EOS, TURN, END_OF_TURN = "<s>", "</s>", "<|turn|>", "<|end|>"
SPECIALS = [BOS, EOS, TURN, END_OF_TURN]
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_LETTERS = bytes_to_unicode()


def spell(piece):
    """A piece of text or bytes as byte-level BPE writes it in a vocabulary."""
    return "".join(_LETTERS[byte] for byte in (piece.encode() if isinstance(piece, str) else piece))


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys([*SPECIALS, *tokens]))}


def _wrapped(core, chat_template):
    core.add_special_tokens(SPECIALS)
    core.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=BOS, eos_token=EOS, chat_template=chat_template
    )


def byte_level(pieces=(), chat_template=CHAT_TEMPLATE):
    """Like GPT-2's and Llama 3's. `pieces` are longer tokens, which only a model produces."""
    tokens = [*(spell(bytes([byte])) for byte in range(256)), *map(spell, pieces)]
    core = Tokenizer(models.BPE(_numbered(tokens), []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return _wrapped(core, chat_template)


def sentencepiece(pieces=()):
    """Like Llama 2's: a marker for spaces, a space before the first word, and byte fallback."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127)), *pieces]
    core = Tokenizer(models.BPE(_numbered(tokens), [], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrapped(core, None)
