"""Finds a saved model's tokenizer, chat template, end tokens and sampling defaults.

One rule finds them all. The nearest source that has a thing supplies it, except for end tokens: fine-tunes
often update only one of the files that name them, so a token from any file of any source ends a reply.
Outside a generation config, that holds only for special and added tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.request import TokenRules
from tokenwire_server.config.text import decoded
from tokenwire_server.models.files.generation_settings import as_list, read_settings
from tokenwire_server.models.files.source import TOKENIZER_FILES, Source

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)


@dataclass(frozen=True)
class Origins:
    """The folder or hub id that supplied each part."""

    tokenizer: str
    chat_template: str | None
    generation_config: list[str]  # nearest first


@dataclass(frozen=True)
class GenerationMetadata:
    """What the saved files say about writing prompts and ending replies."""

    chat_template: str | None
    tool_template: str | None  # some models have another for chats with tools
    image_template: str | None  # the processor's, for chats with images
    response_template: dict[str, Any] | None
    special_tokens: dict[str, Any]  # the template's bos_token, eos_token and so on
    end_ids: set[int]
    settings: dict[str, Any]  # the merged generation configs
    sampling: dict[str, Any]  # the sampling parameters that they set
    rules: TokenRules
    origins: Origins


def find_tokenizer(sources: Sequence[Source], trust_remote_code: bool) -> Any | None:
    """The tokenizer of the nearest source that has one."""
    # A tokenizer of bytes or with code of its own has no vocabulary file, and so comes second.
    for names in (VOCABULARY_FILES, ("tokenizer_config.json",)):
        for source in sources:
            if source.file(*names):
                for name in TOKENIZER_FILES:  # transformers would read a failed request as "absent"
                    source.file(name)
                tokenizer = AutoTokenizer.from_pretrained(
                    source.location, trust_remote_code=trust_remote_code, **source.options
                )
                # transformers builds an empty tokenizer when the files are missing.
                if set(tokenizer.get_vocab().values()) - set(tokenizer.added_tokens_decoder):
                    return tokenizer
    return None


def read_generation_metadata(
    sources: Sequence[Source], tokenizer: Any, model_generation: dict[str, Any]
) -> GenerationMetadata:
    """Merge the sources' settings over `model_generation`, the loaded model's own generation config.

    That is empty for a model that classifies or embeds, to which no generation setting applies.
    """
    generation = dict(model_generation)
    end_ids = [tokenizer.eos_token_id, *as_list(generation.get("eos_token_id"))]
    # An id in config.json may be left over from another vocabulary, and then stands for an ordinary word.
    markers = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    for source in reversed(sources):
        # Read here, because transformers passes over a generation_config.json that it cannot parse.
        saved, config = source.json("generation_config.json"), source.json("config.json")
        generation |= {name: value for name, value in saved.items() if value is not None}
        end_ids += as_list(saved.get("eos_token_id"))
        for settings in (config, config.get("text_config") or {}):
            end_ids += markers.intersection(as_list(settings.get("eos_token_id")))
        end_token = source.json("tokenizer_config.json").get("eos_token")
        if end_token := end_token.get("content") if isinstance(end_token, dict) else end_token:
            token_id = tokenizer.convert_tokens_to_ids(end_token)
            if token_id in markers and tokenizer.convert_ids_to_tokens(token_id) == end_token:
                end_ids.append(token_id)
    template_source = next(filter(_chat_templates, sources), None)
    templates = _chat_templates(template_source) if template_source else {}
    response_templates = (source.json("tokenizer_config.json").get("response_template") for source in sources)
    sampling, rules = read_settings(generation if model_generation else {})
    return GenerationMetadata(
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        image_template=_processor_template(template_source) if template_source else None,
        response_template=next(filter(None, response_templates), None),
        special_tokens=dict(tokenizer.special_tokens_map),
        end_ids={token_id for token_id in end_ids if token_id is not None},
        settings=generation,
        sampling=sampling,
        rules=rules,
        origins=Origins(
            tokenizer.name_or_path,
            template_source.location if template_source else None,
            [source.location for source in sources if source.read("generation_config.json")],
        ),
    )


def _processor_template(source: Source) -> str | None:
    """The template in a processor's own file. The tokenizer beside it often has one for text alone."""
    config = source.json("config.json")
    if config and not config.keys() & {"vision_config", "audio_config"}:
        return None  # a text model has no processor, so a failing hub must not stop it for this file
    template = source.json("chat_template.json").get("chat_template")
    return template if isinstance(template, str) else None


def _chat_templates(source: Source) -> dict[str, str]:
    """The source's chat templates by name. If there are any, one is called "default"."""
    if (default := source.read("chat_template.jinja")) is not None:
        files = {"default": default, "tool_use": source.read("additional_chat_templates/tool_use.jinja")}
        texts = {name: decoded(contents) for name, contents in files.items() if contents is not None}
        return texts if texts["default"] else {}
    template = _processor_template(source) or source.json("tokenizer_config.json").get("chat_template")
    template = template or source.json("chat_template.json").get("chat_template")
    if not isinstance(template, list):
        return {"default": template} if template else {}
    named = {entry["name"]: entry["template"] for entry in template}
    if "default" not in named:
        raise LoadError(f"{source.location!r} has several chat templates and no default; use --chat-template")
    return named
