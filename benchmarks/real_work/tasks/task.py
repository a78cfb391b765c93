"""What a task is, and how its synthetic examples are drawn."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from faker import Faker

Json = dict[str, Any]

_ALTERNATIVES = re.compile(r"\[([^\[\]]*)\]")
_MOST_REPEATS = 10_000


@dataclass(frozen=True)
class Example:
    text: str  # the user's message
    answer: str


@dataclass(frozen=True)
class Task:
    name: str
    system_prompt: str
    draw: Callable[[Faker], Example]
    training_size: int
    batch_size: int
    written_examples: Sequence[Example] = ()  # trained on, where no generator can write the answers
    is_right: Callable[[str, str], bool] = operator.eq  # takes the reply, then the example's answer
    answers_repeat: bool = False
    schema: Json | None = None
    tools: Sequence[Json] = ()  # in OpenAI's form; a call is required
    repetition_penalty: float = 1.0
    max_new_tokens: int = 192

    def messages(self, example: Example) -> list[Json]:
        return [{"role": "system", "content": self.system_prompt}, {"role": "user", "content": example.text}]

    def training_examples(self) -> list[Example]:
        return [*self.written_examples, *islice(self._distinct(), self.training_size)]

    def unseen_examples(self) -> Iterator[Example]:
        return islice(self._distinct(), self.training_size, None)

    def _distinct(self) -> Iterator[Example]:
        """Always the same examples, of which no two have the same text or, labels apart, the same answer."""
        fake = Faker("en_US")
        fake.seed_instance(self.name)
        seen: set[str] = set()
        repeats = 0
        while repeats < _MOST_REPEATS:
            example = self.draw(fake)
            keys = {example.text} if self.answers_repeat else {example.text, example.answer}
            repeats += 1
            if seen.isdisjoint(keys):
                seen |= keys
                repeats = 0
                yield example
        raise SystemExit(f"the task {self.name} has no more inputs: ask for fewer rounds")


def phrase(fake: Faker, *patterns: str, **values: object) -> str:
    """One of the patterns, with one choice for each `[a|b]`, which may nest, and its `{values}` filled in."""
    text = fake.random.choice(patterns)
    while _ALTERNATIVES.search(text):
        text = _ALTERNATIVES.sub(lambda match: fake.random.choice(match[1].split("|")), text)
    return " ".join(text.format(**values).split())


def product(fake: Faker) -> str:
    return phrase(
        fake,
        "[|||black|white|green|navy|red|grey|large|small|folding|oak|steel|bamboo|vintage|compact|outdoor] "
        "[desk lamp|bookshelf|office chair|rain jacket|backpack|kettle|toaster|yoga mat|frying pan|doormat|"
        "bike pump|tent|suitcase|monitor stand|keyboard|coffee grinder|bath towel|wall clock|plant pot|"
        "cutting board|sleeping bag|tool box|step ladder|picture frame|laundry basket|thermos|hammock|"
        "bar stool|mirror|umbrella|shoe rack|blender|space heater|dog bed|tripod|wine rack|garden hose]",
    )


def day(fake: Faker) -> str:
    return f"{fake.month_name()} {fake.random.randint(1, 28)}"
