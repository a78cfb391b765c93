"""Plans how each of a model's replies is steered and read: its thinking, its calls and its constraint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.request import Constraint, Input, Output
from tokenwire_server.decoding.constraints.either import AnswerGuide
from tokenwire_server.decoding.constraints.grammar import Grammar, grammar_of
from tokenwire_server.decoding.reply_parser import Reading, ReplyParser
from tokenwire_server.decoding.thought import Phase, ThoughtGuide, ThoughtTokens
from tokenwire_server.decoding.tools.calling import ToolCalling
from tokenwire_server.decoding.tools.rules import Rules
from tokenwire_server.prompts.encoder import PromptEncoder
from tokenwire_server.prompts.vocabulary import Vocabulary

_TAIL_TOKENS = 64  # of a prompt: enough for any tag and the whitespace after it


@dataclass(frozen=True)
class ReplyPlan:
    grammars: Sequence[Grammar]  # the answer follows one of them, if there are any. The reasoning is free
    parser: ReplyParser | None
    phase: Phase  # the phase in which the reply starts
    budget: int | None  # max_reasoning_tokens


class ReplyFormat:
    def __init__(
        self, tokenizer: Any, prompts: PromptEncoder, response_template: Any, vocabulary: Vocabulary
    ) -> None:
        self._new_parser = tokenizer.get_response_parser
        self._vocabulary = vocabulary
        self._thinking = thinking = prompts.template.thinking
        self.tools = ToolCalling(tokenizer, prompts.template, response_template, vocabulary)
        self._tokens = ThoughtTokens(thinking, vocabulary, prompts.encode_continuation)
        self._markers = vocabulary.special_in("\n".join([*thinking.tags, thinking.answer_opening]))
        self.supports_thinking = thinking.supported

    def plan(
        self,
        source: Input,
        prompt_ids: Sequence[int],
        output: Output,
        constraint: Constraint | None,
        budget: int | None,
        streamed: bool = False,
    ) -> ReplyPlan:
        chat = source if isinstance(source, Chat) else None
        offers_tools, separate = bool(chat and chat.offered_tools), output.separate_reasoning
        syntax = self.tools.syntax(chat) if chat and offers_tools else None
        grammars = self._grammars(chat, constraint, separate)
        thinks = bool(chat and self.supports_thinking)
        if thinks and chat and chat.thinking is False:
            budget = 0  # closes the thought of a model that starts one anyway

        # A thought that stays in the text would break the format that was asked for.
        is_formatted = bool(constraint or (chat and chat.forces_call))
        may_think = separate or (not is_formatted and (thinks or offers_tools or budget is not None))
        phase = self._phase_after(chat, prompt_ids) if may_think else Phase.ANSWER
        if phase is Phase.START and is_formatted and not self.supports_thinking:
            phase = Phase.ANSWER  # else a model that never thinks could leave the grammar by writing "<"

        if not (separate or syntax or (thinks and self._markers and not constraint)):
            return ReplyPlan(grammars, None, phase, budget)
        markers = {**self._markers, **(self.tools.markers if syntax or self._thinking.answer_opening else {})}
        # Under a constraint, what looks like a special token is the caller's text.
        hide = output.skip_special_tokens and not constraint
        streams_calls, text_or_calls = streamed and bool(syntax), bool(constraint)
        reading = Reading(
            self._thinking, phase, separate, markers, hide, chat, syntax, streams_calls, text_or_calls
        )
        return ReplyPlan(grammars, ReplyParser(self._new_parser, reading), phase, budget)

    def _grammars(self, chat: Chat | None, constraint: Constraint | None, separate: bool) -> list[Grammar]:
        """A constraint is for the text, so beside it the model may make calls instead."""
        text, continues = constraint and grammar_of(constraint), bool(chat and chat.continue_final_message)
        if text and separate and self._thinking.answer_opening and not continues:
            rules = Rules(self._markers)
            opening = rules.text(self._thinking.answer_opening)
            text = replace(text, body=f"{opening} {text.body}", rules=rules.grammar("").rules)
        calls = None
        if chat and (chat.needs_grammar or (text and chat.offered_tools and not continues)):
            calls = self.tools.grammar(chat, may_talk=not (text or chat.forces_call))
        return [grammar for grammar in (None if chat and chat.forces_call else text, calls) if grammar]

    def thought_guide(
        self, plan: ReplyPlan, output: Output, answer: AnswerGuide | None
    ) -> ThoughtGuide | None:
        if plan.phase is Phase.ANSWER:
            return None
        shown = plan.parser.markers if plan.parser else self._markers.values()
        skipped = self._vocabulary.special_ids.difference(shown) if output.skip_special_tokens else ()
        return ThoughtGuide(self._tokens, plan.phase, plan.budget, answer, skipped)

    def _phase_after(self, chat: Chat | None, prompt_ids: Sequence[int]) -> Phase:
        opening, closing = self._thinking.tags
        if chat and chat.continue_final_message:
            written = chat.messages[-1].text
            return Phase.THOUGHT if written.rfind(opening) > written.rfind(closing) else Phase.ANSWER
        tail = self._vocabulary.decode(prompt_ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(opening):
            return Phase.THOUGHT
        # With channels, as in gpt-oss, the closing tag ends every prompt, and so means nothing here.
        return Phase.ANSWER if tail.endswith(closing) and not self._thinking.answer_opening else Phase.START
