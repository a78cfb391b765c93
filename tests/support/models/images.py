"""Tiny models that take images, each with its processor, and transformers' answers about pictures."""

import json
from dataclasses import dataclass, replace
from io import BytesIO
from unittest.mock import patch

import numpy as np
import PIL.Image
import transformers
from transformers.image_utils import load_image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.support.models.families import load_as_saved, random_family_model
from tests.support.models.family_configs import FAMILIES, SIGLIP
from tests.support.models.reference import NEW_TOKENS, Reference
from tests.support.models.tokenizers import byte_level

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Kind:
    """A family's processor. `tokens` are by the config's key for each, where it has one."""

    processor: str
    settings: dict
    image_settings: dict
    placeholder: str
    tokens: dict
    config: dict


def _qwen(patch_size, **config):
    pixels = {"shortest_edge": 32**2, "longest_edge": 256**2}
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    return Kind(
        "Qwen3VLProcessor" if patch_size == 16 else "Qwen2_5_VLProcessor",
        {},
        {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch_size, "size": pixels},
        "<|vision_start|><|image_pad|><|vision_end|>",
        {f"{key}_token_id": f"<|{name}|>" for key, name in (names | {"vision_end": "vision_end"}).items()},
        config,
    )


_SMOLVLM = Kind(
    "Idefics3Processor",
    {"image_seq_len": 4},
    {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
    },
    "<image>",
    {"image_token_id": "<image>", 1: "<fake_token_around_image>", 2: "<end_of_utterance>", 3: "<global-img>"},
    {},
)
KINDS = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "gemma3": Kind(
        "Gemma3Processor",
        {"image_seq_length": 36},  # more than the window
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
        "<boi>",
        {"image_token_index": "<soft>", "boi_token_index": "<boi>", "eoi_token_index": "<eoi>"},
        {"mm_tokens_per_image": 36, "vision_config": SIGLIP | {"vision_use_head": False, "image_size": 48}},
    ),
    "qwen3_vl": _qwen(16),
    "qwen3_5": _qwen(16),
    "qwen3_5_moe": _qwen(16),
    "qwen2_5_vl": _qwen(14),
}


def picture(seed, width=160, height=96, kind="PNG", **options):
    """The file of a picture of coloured patches."""
    colours = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    file = BytesIO()
    PIL.Image.fromarray(colours).resize((width, height)).save(file, kind, **options)
    return file.getvalue()


def user(*parts):
    return {"role": "user", "content": list(parts)}


def save_image_model(name, folder):
    kind, family = KINDS[name], FAMILIES[name]
    tokenizer = byte_level(chat_template=_TEMPLATE.replace("IMAGE", kind.placeholder))
    tokenizer.add_tokens(list(kind.tokens.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    if name == "gemma3":
        path = folder / "tokenizer_config.json"
        named = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"extra_special_tokens": named}))
    ids = {key: tokenizer.convert_tokens_to_ids(t) for key, t in kind.tokens.items() if isinstance(key, str)}
    with patch.dict(FAMILIES, {name: replace(family, settings=family.settings | kind.config | ids)}):
        random_family_model(name, vocab_size=len(tokenizer)).save_pretrained(folder)
    settings = kind.settings | {"processor_class": kind.processor}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(kind.image_settings))
    return folder


class ImageReference(Reference):
    """Gives a whole chat to the processor at once, and all that it returns to `generate`."""

    def __init__(self, source, model, processor):
        super().__init__(source, model)
        self._processor = processor

    @classmethod
    def of(cls, name, folder, model=None):
        stock = getattr(transformers, KINDS[name].processor)
        parts = dict.fromkeys(stock.get_attributes()) | {
            "image_processor": AutoImageProcessor.from_pretrained(folder),
            "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
        }
        with patch.object(stock, "check_argument_for_proper_class"):  # a video processor needs torchvision
            processor = stock(**parts, **KINDS[name].settings)
        return cls(folder, model or load_as_saved(folder), processor)

    def about(self, messages, max_new_tokens=NEW_TOKENS):
        files = [part for m in messages for part in m["content"] if isinstance(part, bytes)]
        described = [
            m if isinstance(m["content"], str) else m | {"content": list(map(_described, m["content"]))}
            for m in messages
        ]
        template = self._processor.chat_template or self.tokenizer.chat_template
        text = self.tokenizer.apply_chat_template(
            described, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        images = [[load_image(PIL.Image.open(BytesIO(file))) for file in files]] if files else None
        inputs = dict(
            self._processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        )
        del inputs["attention_mask"]
        with patch.object(self, "encode", return_value=inputs.pop("input_ids")[0].tolist()):
            return self.answer({}, max_new_tokens, **inputs)


def _described(part):
    return {"type": "image"} if isinstance(part, bytes) else {"type": "text", "text": part}


def ask(client, messages, max_new_tokens=NEW_TOKENS, **options):
    return client.generate(
        messages=messages, temperature=0, max_new_tokens=max_new_tokens, top_logprobs=0, **options
    )
