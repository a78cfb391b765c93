"""Tiny models that take images, each with its processor, and transformers' answers about pictures."""

import json
from dataclasses import dataclass, field, replace
from io import BytesIO
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.image_utils import load_image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.support.models.families import load_as_saved, random_family_model
from tests.support.models.family_configs import FAMILIES, SIGLIP
from tests.support.models.reference import NEW_TOKENS, Reference
from tests.support.models.tokenizers import byte_level
from tokenwire_server.hf.vision import processor as server_processor

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Kind:
    """A family's processor. `tokens` are by the config's key for each, where it has one.

    `named` are the tokens that the processor asks the tokenizer for.
    """

    processor: str
    settings: dict
    image_settings: dict
    placeholder: str
    tokens: dict
    config: dict
    named: dict = field(default_factory=dict)


def _changed(name, part, **settings):
    return {part: FAMILIES[name].settings[part] | settings}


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


def _gemma4(processor="Gemma4Processor", config=None, **image_settings):
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    image_settings |= {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
    tokens = {f"{name}_id": token for name, token in named.items()} | {"video_token_id": "<|video|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokens |= {"boa_token_id": "<|audio>", "eoa_token_index": "<audio|>"}
    return Kind(processor, {}, image_settings, "<|image|>", tokens, config or {}, named)


class PixtralStandIn(transformers.ProcessorMixin):
    """Stands in for PixtralProcessor, which needs torchvision. The image processor is the real one."""

    image_token = "[IMG]"

    def __init__(self, image_processor, tokenizer):
        super().__init__(image_processor, tokenizer)

    def __call__(self, text, images, **options):
        inputs = self.image_processor(images, patch_size=16, return_tensors="pt") if images else {}
        whole, *pieces = text[0].split("[IMG]")
        for (height, width), piece in zip(inputs.get("image_sizes", ()), pieces, strict=True):
            whole += "[IMG_BREAK]".join(["[IMG]" * (width // 16)] * (height // 16)) + "[IMG_END]" + piece
        return {**self.tokenizer([whole], **options), **inputs}


# Both find a processor by its name. Importing parts of transformers replaces its module, so they may differ.
transformers.PixtralStandIn = server_processor.transformers.PixtralStandIn = PixtralStandIn
_PIXTRAL = Kind(
    "PixtralStandIn",
    {},
    {"image_processor_type": "PixtralImageProcessor", "patch_size": 8, "size": {"longest_edge": 96}},
    "[IMG]",
    {"image_token_index": "[IMG]", 1: "[IMG_BREAK]", 2: "[IMG_END]"},
    _changed("mistral3", "vision_config", image_size=96),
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
_WIDE_WINDOW = _changed("gemma4_unified", "text_config", sliding_window=72)  # which holds a whole image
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
        {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
    ),
    "gemma4_e": _gemma4(),
    "gemma4": _gemma4(config=_changed("gemma4", "vision_config", position_embedding_size=128)),
    # This image processor stands in for the family's own, which needs torchvision. So does Muse Glimmer's.
    "gemma4_unified": _gemma4("Gemma4UnifiedProcessor", _WIDE_WINDOW, patch_size=12, pooling_kernel_size=1),
    "muse_glimmer": replace(
        _qwen(14),
        processor="MuseGlimmerProcessor",
        placeholder="<|patch|>",
        tokens={"image_token_id": "<|patch|>", 1: "<|image_start|>", 2: "<|image_end|>"},
    ),
    "mistral3": _PIXTRAL,
    "ministral3": _PIXTRAL,
    "qwen3_vl_moe": _qwen(16),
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
    if kind.named:
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"extra_special_tokens": kind.named}))
    ids = {key: tokenizer.convert_tokens_to_ids(t) for key, t in kind.tokens.items() if isinstance(key, str)}
    with patch.dict(FAMILIES, {name: replace(family, settings=family.settings | kind.config | ids)}):
        tables = {"vocab_size", "vocab_size_per_layer_input"} & family.settings["text_config"].keys()
        random_family_model(name, **dict.fromkeys(tables, len(tokenizer))).save_pretrained(folder)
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
        inputs = self._inputs(messages, add_generation_prompt=True)
        with patch.object(self, "encode", return_value=inputs.pop("input_ids")[0].tolist()):
            return self.answer({}, max_new_tokens, **inputs)

    @torch.inference_mode()
    def reply_logprobs(self, messages, reply):
        """Of each token of the reply, from one forward pass over the answered chat."""
        start = self._inputs(messages, add_generation_prompt=True)["input_ids"].shape[1]
        inputs = self._inputs([*messages, {"role": "assistant", "content": reply}])
        logprobs = self.model(**inputs).logits[0, start - 1 : -1].log_softmax(-1)
        return logprobs.gather(1, inputs["input_ids"][0, start:, None])[:, 0].tolist()

    def _inputs(self, messages, **options):
        files = [part for m in messages for part in m["content"] if isinstance(part, bytes)]
        described = [
            m if isinstance(m["content"], str) else m | {"content": list(map(_described, m["content"]))}
            for m in messages
        ]
        template = self._processor.chat_template or self.tokenizer.chat_template
        text = self.tokenizer.apply_chat_template(
            described, chat_template=template, tokenize=False, **options
        )
        images = [[load_image(PIL.Image.open(BytesIO(file))) for file in files]] if files else None
        plain = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        inputs = dict(self._processor(text=[text], images=images, **plain))
        del inputs["attention_mask"]
        return inputs


def _described(part):
    return {"type": "image"} if isinstance(part, bytes) else {"type": "text", "text": part}


def ask(client, messages, max_new_tokens=NEW_TOKENS, **options):
    return client.generate(
        messages=messages, temperature=0, max_new_tokens=max_new_tokens, top_logprobs=0, **options
    )
