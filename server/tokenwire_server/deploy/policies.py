"""Builds the decoding policy of the served model, and of each adapter as it is loaded."""

from tokenwire_server.catalog import SERVED_VERSION, Entry
from tokenwire_server.config.settings import PLAIN_CHAT, Config
from tokenwire_server.decoding.chat import ChatTemplate
from tokenwire_server.decoding.policy import Policy
from tokenwire_server.decoding.prompt import PromptEncoder
from tokenwire_server.decoding.vocabulary import Vocabulary
from tokenwire_server.deploy.paths import Started
from tokenwire_server.errors import InvalidRequestError, LoadError, explained
from tokenwire_server.model.adapters.files import check_architecture, open_adapter
from tokenwire_server.model.adapters.shared import ADVICE, read_shared
from tokenwire_server.model.conventions import Conventions, find_tokenizer, read_conventions
from tokenwire_server.model.layout import own_places
from tokenwire_server.model.source import Source
from tokenwire_server.reply import AdapterInfo
from tokenwire_server.request import Adapter, Message


class Policies:
    def __init__(self, started: Started, config: Config) -> None:
        self._started = started
        self._facts = started.facts
        self._config = config
        self._vocabulary = Vocabulary(self._facts.tokenizer, self._facts.vocabulary_rows)

    def served(self) -> Policy:
        weights = self._started.served_adapter
        return self._policy(self._facts.conventions, Adapter(SERVED_VERSION, weights) if weights else None)

    def read_adapter(self, name: str, location: str, version: int) -> Entry:
        """A named adapter takes the place of the served one, on the same base."""
        facts, host = self._facts, self._started.host
        if facts.changed_base:
            raise LoadError(
                f"the served adapter has changed the base ({facts.changed_base[0]}), so no other can share it"
            )
        with explained(f"cannot load {location!r}"):
            source = Source.find(location)
            files = open_adapter(source)
            self._check_size(files.weights.stat().st_size, "on disk")
            check_architecture(files, facts.model_type)
            updates = read_shared(files, host.layers())
            size = sum(update.size_bytes for update in updates.values())
            self._check_size(size, "in memory")

            # Code that comes with a named adapter never runs.
            tokenizer = find_tokenizer([source], trust_remote_code=False) or facts.tokenizer
            if tokenizer is not facts.tokenizer and tokenizer.get_vocab() != facts.tokenizer.get_vocab():
                raise LoadError(f"the adapter's tokenizer would change the shared vocabulary; {ADVICE}")
            places = [source, *own_places(facts.layout.weights)]
            conventions = read_conventions(places, tokenizer, facts.generation)
            policy = self._policy(conventions, Adapter(version, host.prepare(updates)))
        rank = max(len(update.down) for update in updates.values())
        return Entry(policy, AdapterInfo(name, location, version, rank, size))

    def _check_size(self, size: int, where: str) -> None:
        if size > (limit := self._config.max_adapter_bytes):
            raise LoadError(f"the adapter has {size} bytes {where}, and --max-adapter-bytes is {limit}")

    def _policy(self, conventions: Conventions, adapter: Adapter | None) -> Policy:
        config, facts, execution = self._config, self._facts, self._started.execution
        source = (
            None if config.chat_template == PLAIN_CHAT else config.chat_template or conventions.chat_template
        )
        template = ChatTemplate(facts.tokenizer, source, conventions.special_tokens, config.system_prompt)
        vocabulary = self._vocabulary.ending_at(conventions.end_ids)
        prompts = PromptEncoder(facts.tokenizer, vocabulary, template, config, execution.context_tokens)
        try:
            if config.chat_template or config.prompt_as_chat:
                template.render([Message("user", "Hello")])
            return Policy(
                prompts,
                vocabulary,
                conventions.sampling,
                conventions.rules,
                config,
                execution,
                facts.decoder_start_id,
                adapter,
            )
        except InvalidRequestError as error:
            raise LoadError(f"this configuration can serve no request: {error}") from None
