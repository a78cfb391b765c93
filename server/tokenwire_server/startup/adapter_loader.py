"""Loads named adapters, and builds the request preparer of each and of the served model."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.errors import InvalidRequestError, LoadError, UnsupportedError, explained
from tokenwire_server.api.image_inputs import ImageReader
from tokenwire_server.api.pooling import Pooling
from tokenwire_server.api.reply import AdapterInfo
from tokenwire_server.api.request import Adapter
from tokenwire_server.config.settings import PLAIN_CHAT, Config
from tokenwire_server.decoding.constraints.guide import GrammarCompiler
from tokenwire_server.decoding.reply_format import ReplyFormat
from tokenwire_server.hf.lora.opening import open_adapter
from tokenwire_server.hf.lora.plain import ADVICE, read_plain
from tokenwire_server.hf.lora.renaming import fit_adapter
from tokenwire_server.models.files.fingerprint import adapted_fingerprint, tokenizer_digest
from tokenwire_server.models.files.metadata import (
    GenerationMetadata,
    find_tokenizer,
    read_generation_metadata,
)
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.lora.files import check_architecture, check_size
from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.prompts.chat.template import ChatTemplate
from tokenwire_server.prompts.encoder import PromptEncoder
from tokenwire_server.prompts.vocabulary import Vocabulary
from tokenwire_server.serving.adapter_registry import SERVED_VERSION, Entry
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.sampling_defaults import SamplingDefaults
from tokenwire_server.startup.fingerprints import served_fingerprint
from tokenwire_server.startup.image_readers import ImageReaders
from tokenwire_server.startup.pooling import read_pooled_adapter
from tokenwire_server.startup.selection import StartedBackend

log = logging.getLogger(__name__)


class AdapterLoader:
    """Pairs an adapter's weights with its tokenizer, chat template and defaults."""

    def __init__(self, started: StartedBackend, config: Config) -> None:
        self._started = started
        self._metadata = started.metadata
        self._config = config
        self._vocabulary = Vocabulary(self._metadata.tokenizer, self._metadata.vocabulary_rows)
        self._compiler = GrammarCompiler(self._vocabulary, self._metadata.decoder_start_id is not None)
        self._tokenizers: WeakValueDictionary[tuple[bytes, str], Any] = WeakValueDictionary()
        self._images = ImageReaders(started, config)
        if config.loads_adapters and not self._metadata.changed_base:
            self._read_base_files()

    @cached_property
    def served(self) -> RequestPreparer:
        weights, sources = self._started.served_adapter, self._metadata.sources
        on_tower = None
        if files := self._metadata.on_towers:
            if self._metadata.is_tower_only:
                self._images.check_tower_only(files)
            on_tower = self._images.read_adapter(files)
        self._log_parts(self._config.model, self._metadata.generation)
        return self._preparer(
            self._metadata.tokenizer,
            self._metadata.generation,
            Adapter(SERVED_VERSION, weights) if weights else None,
            self._metadata.fingerprint,
            sources.all,
            self._images.reader(sources.all, self._metadata.tokenizer, on_tower),
            self._metadata.pooling,
        )

    def base(self) -> RequestPreparer:
        """The preparer of the base without the served adapter. Raises if there can be none."""
        metadata = self._metadata
        if not metadata.sources.adapter:
            return self.served
        if not self._config.serve_base:
            raise UnsupportedError("the served model is an adapter, and the server runs without --serve-base")
        if changes := [*metadata.changed_base, *metadata.replaced_head]:
            raise UnsupportedError(f"the served adapter has changed it ({changes[0]})")
        if metadata.pooling:
            raise UnsupportedError("its way to pool may have come with the served adapter")
        try:
            with explained("its own files cannot be read"):
                tokenizer = self._base_tokenizer
                sources = metadata.sources.base_sources
                generation = read_generation_metadata(sources, tokenizer, metadata.generation_config)
                images = self._images.reader(sources, tokenizer, None)
                return self._preparer(tokenizer, generation, None, metadata.base_fingerprint, sources, images)
        except LoadError as error:  # the adapter can be served without its base
            log.warning("the base cannot be asked for: %s", error)
            raise UnsupportedError(
                "its own files cannot serve a request; the server's log has the cause"
            ) from None

    def read_adapter(self, name: str, location: str, version: int) -> Entry:
        """Load a named adapter. For its requests it replaces the served adapter, on the same base."""
        metadata, host, max_bytes = self._metadata, self._started.host, self._config.max_adapter_bytes
        assert host
        if metadata.changed_base:
            raise LoadError(
                f"the served adapter has changed the base ({metadata.changed_base[0]}), "
                "so no other can share it"
            )
        with explained(f"cannot load {location!r}"):
            source = Source.find(location)
            pooling = metadata.pooling
            files = open_adapter(source, pooling.head if pooling else "generate", max_bytes)
            check_architecture(files, metadata.sources.weights)
            fitted = fit_adapter(files, metadata.tree)
            updates: Updates = {}
            if fitted is None:
                self._images.check_tower_only(files)
            elif pooling:
                updates, prepare, pooling = read_pooled_adapter(fitted, metadata, host)
            else:
                updates = read_plain(fitted, host.layers())
                prepare = partial(host.prepare, updates)
            size = sum(update.size_bytes for update in updates.values())
            on_tower = self._images.read_adapter(files)
            size += on_tower.size_bytes if on_tower else 0
            check_size(size, max_bytes, "in memory")
            fingerprint = adapted_fingerprint(metadata.base_fingerprint, files)

            sources = replace(metadata.sources, adapter=source, base_tokenizer=self._base_tokenizer)
            tokenizer = self._tokenizer_of(sources.adapter_sources)
            generation = read_generation_metadata(sources.all, tokenizer, metadata.generation_config)
            self._log_parts(location, generation)
            tokenizer = self._shared(tokenizer)
            images = self._images.reader(sources.all, tokenizer, on_tower)
            adapter = Adapter(version, prepare()) if fitted else None
            preparer = self._preparer(
                tokenizer, generation, adapter, fingerprint, sources.all, images, pooling
            )
        rank = max((update.rank for update in updates.values()), default=on_tower.rank if on_tower else 0)
        info = AdapterInfo(name, location, version, rank, size)
        return Entry(preparer, info, adapted_fingerprint("", files))

    def _read_base_files(self) -> None:
        """Read what later adapters need of the base now, even if the served adapter brings its own."""
        metadata = self._metadata
        with suppress(Exception):  # the model can still be served, and loading an adapter reports the fault
            read_generation_metadata(metadata.sources.base_sources, self._base_tokenizer, {})

    @cached_property
    def _base_tokenizer(self) -> Any:
        """The base's tokenizer. One that came with the served adapter is not for other adapters."""
        sources = self._metadata.sources
        found = (
            find_tokenizer(sources.base_sources, self._config.trust_remote_code) if sources.adapter else None
        )
        return found or self._metadata.tokenizer

    def _tokenizer_of(self, sources: list[Source]) -> Any:
        # Code that comes with a named adapter never runs.
        tokenizer = find_tokenizer(sources, trust_remote_code=False)
        if tokenizer is None:
            return self._base_tokenizer
        if tokenizer.get_vocab() != self._base_tokenizer.get_vocab():
            raise LoadError(f"the adapter's tokenizer would change the shared vocabulary; {ADVICE}")
        return tokenizer

    def _shared(self, tokenizer: Any) -> Any:
        """An equal tokenizer that is already loaded, or this one. Most adapters bring the same large one."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            return tokenizer
        return self._tokenizers.setdefault((tokenizer_digest(tokenizer), tokenizer.bos_token), tokenizer)

    def _log_parts(self, subject: str, generation: GenerationMetadata) -> None:
        origins = generation.origins
        log.info(
            "%s: weights from %s, tokenizer from %s, chat template from %s, generation_config from %s",
            subject,
            self._metadata.sources.weights.location,
            origins.tokenizer,
            "--chat-template" if self._config.chat_template else origins.chat_template or "nowhere",
            " and ".join(origins.generation_config) or "nowhere",
        )
        if not self._metadata.pooling:
            defaults = SamplingDefaults(generation.sampling, generation.rules, self._config)
            log.info("%s: %s", subject, defaults.described())

    def _preparer(
        self,
        tokenizer: Any,
        generation: GenerationMetadata,
        adapter: Adapter | None,
        weights_fingerprint: str,
        sources: Sequence[Source],
        images: ImageReader,
        pooling: Pooling | None = None,
    ) -> RequestPreparer:
        config, metadata, execution = self._config, self._metadata, self._started.execution
        source = (
            None if config.chat_template == PLAIN_CHAT else config.chat_template or generation.chat_template
        )
        tool_source = None if config.chat_template else generation.tool_template
        vocabulary = self._vocabulary.ending_at(generation.end_ids)
        template = ChatTemplate(
            tokenizer,
            source,
            generation.special_tokens,
            config.system_prompt,
            tool_source,
            vocabulary.end_texts,
            None if config.chat_template else generation.image_template,
        )
        prompts = PromptEncoder(tokenizer, vocabulary, template, config, execution.context_tokens)
        fingerprint = served_fingerprint(
            weights_fingerprint, config, metadata, sources, tokenizer, generation, pooling
        )
        try:
            if config.chat_template or config.prompt_as_chat:
                template.render(Chat([Message("user", "Hello")]))
            return RequestPreparer(
                prompts,
                ReplyFormat(tokenizer, prompts, generation.response_template, vocabulary),
                self._compiler,
                vocabulary,
                generation.sampling,
                generation.rules,
                config,
                execution,
                metadata.decoder_start_id,
                adapter,
                fingerprint,
                pooling and prompts.texts.with_template(pooling, source),
                images,
            )
        except InvalidRequestError as error:
            raise LoadError(f"this configuration can serve no request: {error}") from None
