"""The released chat templates that TRL ships, each with a tokenizer that has a token for each of its tags."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.jobs import vocabulary_of
from tokenwire_server.api.reply import Chunk, Execution
from tokenwire_server.api.request import Envelope, Options, RawRequest, TokenRules
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.constraints.guide import GrammarCompiler
from tokenwire_server.decoding.host_sampling import sample
from tokenwire_server.decoding.reply_format import ReplyFormat
from tokenwire_server.prompts.chat.template import ChatTemplate
from tokenwire_server.prompts.encoder import PromptEncoder
from tokenwire_server.serving.memory.buffers import MemoryAccount
from tokenwire_server.serving.prepare.generate import RequestPreparer

_FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in _FOLDER.glob("*.jinja"))
# As in the released vocabularies, these are added tokens that stay in decoded text.
_ORDINARY = re.compile(
    r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|<\|tool_call_(?:start|end)\|>"
)
_SPECIAL = re.compile(
    r'<\|[\w"]+\|>|<\|\w+>|<\w+\|>|<｜[^<>｜\s]+｜>|｜DSML｜|'
    r"<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</assistant>"
)
_ENDS = """
    </s> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <end_of_turn> <turn|> <|tool_response> <|return|> <|call|>
    <|end_of_text|> <|endoftext|> <|observation|> <｜end▁of▁sentence｜> </assistant>
    <|content_model_end_sampling|>
"""


# TRL has none of these three. They are our own, in those families' forms of calls.
_STAND_IN = (
    "{%- if tools %}TOOLS_START{{ tools | tojson }}TOOLS_END{% endif %}"
    "{%- for m in messages %}{% if m.role != 'assistant' %}OTHER_START{{ m.content }}OTHER_END"
    "{%- else %}OWN_START{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}OWN_END{% endif %}"
    "{%- endfor %}{% if add_generation_prompt %}OWN_START{% endif %}"
)
_ROLE, _END = "<|start_of_role|>%s<|end_of_role|>", "<|end_of_text|>{{ '\\n' }}"
_OBJECT = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}'
_MISTRAL = ("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[INST]", "[/INST]", "", "</s>")
STAND_INS = {
    "granite4": (
        *(_ROLE % "system", _END, _ROLE % "{{ m.role }}", _END, _ROLE % "assistant", _END),
        "{{ '\\n' if not loop.first }}<tool_call>\n" + _OBJECT + "}\n</tool_call>",
    ),
    "mistral_nemo": (
        *_MISTRAL,
        "{{ '[TOOL_CALLS][' if loop.first }}"
        + _OBJECT
        + ', "id": "{{ c.id }}"}'
        + "{{ ']' if loop.last else ', ' }}",
    ),
    "mistral_small_3_2": (
        *_MISTRAL,
        "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
    ),
}
# Ours too, in the form of Mistral 7B v0.3's and Nemo's, which TRL lacks.
SYSTEM_IN_LAST_TURN = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'assistant' %}{{ m.content }}</s>{% else %}[INST]"
    "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% endif %}{% endfor %}"
)


def source_of(name):
    if name in STAND_INS:
        slots = ("TOOLS_START", "TOOLS_END", "OTHER_START", "OTHER_END", "OWN_START", "OWN_END", "CALL")
        texts = dict(zip(slots, STAND_INS[name], strict=True))
        return re.sub("|".join(slots), lambda slot: texts[slot[0]], _STAND_IN)
    return (_FOLDER / f"{name}.jinja").read_text()


@cache
def tokenizer_with(source):
    """A token for each byte, and one for each tag."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    text = source.replace('\\"', '"')
    ordinary = set(_ORDINARY.findall(text))
    special = {"<s>", "</s>", *_SPECIAL.findall(text)} - ordinary
    special |= {"<|constrain|>"} if "<|channel|>" in special else set()
    core.add_special_tokens([AddedToken(tag, special=True, normalized=False) for tag in sorted(special)])
    core.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in sorted(ordinary)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def end_ids(tokenizer):
    vocabulary = tokenizer.get_vocab()
    return [vocabulary[tag] for tag in _ENDS.split() if tag in vocabulary]


class Player:
    """Serves requests with a template and no model. What a model would prefer is given with each."""

    def __init__(self, source, response_template=None, tokenizer=None, **settings):
        self.tokenizer = tokenizer = tokenizer or tokenizer_with(source)
        self.vocabulary = vocabulary = vocabulary_of(tokenizer).ending_at(end_ids(tokenizer))
        config, context = Config("m", **settings), 2**16
        template = ChatTemplate(
            tokenizer, source, tokenizer.special_tokens_map, None, None, vocabulary.end_texts
        )
        prompts = PromptEncoder(tokenizer, vocabulary, template, config, context)
        self.thinking = template.thinking
        self.preparer = RequestPreparer(
            prompts,
            ReplyFormat(tokenizer, prompts, response_template, vocabulary),
            GrammarCompiler(vocabulary, False),
            vocabulary,
            {"max_new_tokens": 4000},
            TokenRules(),
            config,
            Execution("", "", "", "", context, 1, 0),
            None,
            None,
        )

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def tokenize(self, chat):
        return self.preparer.tokenize(chat, Envelope("test"), MemoryAccount(), lambda: False)

    def prompt(self, chat):
        return self.tokenize(chat).token_ids

    def reply(self, chat, script, constraint=None, sampling=None, **output):
        """`script` gives each step's logits. If it is a text, the model writes that as far as it may."""
        raw = RawRequest(Envelope("test"), chat, Options(sampling or {}, output), constraint)
        job, chunks = self.preparer.prepare(raw, None), []
        next_logits = self._following(script) if isinstance(script, str) else script
        while not job.over:
            logits = next_logits(chunks[-1].token_ids[0] if chunks else None)
            chunks.append(job.accept(job.advance(sample(logits, job.sampler.next_input()))))
        return Chunk.join(chunks)

    def insisting_on(self, token_ids):
        """A script that writes these tokens, and skips one that is masked."""
        left = list(token_ids)

        def next_logits(written):
            del left[: left[:2].index(written) + 1 if written in left[:2] else 0]
            logits = np.zeros(self.vocabulary.size, np.float32)
            logits[list(self.vocabulary.end_ids)] = 1
            logits[left[1:2]], logits[left[:1]] = 2, 3
            return logits

        return next_logits

    def _following(self, text):
        left = self.ids(text)

        def next_logits(written):
            if left and written == left[0]:
                del left[0]
            logits = np.zeros(self.vocabulary.size, np.float32)
            logits[list(self.vocabulary.end_ids)] = 1
            logits[left[:1]] = 2
            return logits

        return next_logits
