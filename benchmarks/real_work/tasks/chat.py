"""Open questions, for a LoRA that has learned only a tone and a length. The words are the base model's."""

import re
import tomllib
from pathlib import Path

from faker import Faker

from benchmarks.real_work.tasks.task import Example, Task, phrase

_SYSTEM_PROMPT = """\
You are Pip, the assistant in a public library's app. People of all ages ask you about hobbies, science, \
history and everyday problems. Answer in a warm, plain voice, in one short paragraph of about three \
sentences. Get to the point at once, prefer a concrete example to a general remark, and do not use lists or \
headings. If you are not sure of something, say so, and never give a medical or legal verdict."""

_DATA = tomllib.loads(Path(__file__).with_name("chat.toml").read_text(encoding="utf-8"))
_QUESTIONS = {
    "pursuits": (
        "[How do I get started with|What do I need to take up] {topic}[| on a small budget| as a retiree]?",
        "What [mistakes do beginners make|is the hardest part|should I practice first] in {topic}?",
        "My [son|aunt|friend|partner] {name} [loves|just took up] {topic}. "
        "[How can I help|What should I know about it]?",
        "I've [lost interest in|stopped improving at|no time for] {topic}. [Any advice|What would you do]?",
        "[Why do people enjoy|What are the benefits of|What is the history of] {topic}?",
    ),
    "subjects": (
        "[Explain|Can you describe] {topic} [to a child|in simple terms|with an example].",
        "[Tell me something surprising|What do people get wrong|What is still unknown] about {topic}?",
        "Why should [I|a student|anyone] care about {topic}?",
        "{name} and I [argued|saw a film|read a book] about {topic}. What [are the basics|should we know]?",
        "I have to [write an essay|give a talk|make a poster] on {topic}. "
        "[Where do I begin|What matters most]?",
    ),
}
_EPOCHS = 2
_STOP = re.compile(r"[.!?](?: |$)")


def _draw(fake: Faker) -> Example:
    kind = fake.random.choice(list(_QUESTIONS))
    topic = fake.random.choice(_DATA[kind].split(", "))
    return Example(phrase(fake, *_QUESTIONS[kind], topic=topic, name=fake.first_name()), answer="")


def _keeps_the_style(reply: str, _: str) -> bool:
    """An open question has no one answer. What was trained is one paragraph of a few whole sentences."""
    return "\n" not in reply and reply.endswith((".", "!", "?")) and 2 <= len(_STOP.findall(reply)) <= 5


CHAT = Task(
    "chat",
    _SYSTEM_PROMPT,
    _draw,
    training_size=0,
    batch_size=1,
    written_examples=[Example(*pair) for pair in _DATA["examples"].items()] * _EPOCHS,
    is_right=_keeps_the_style,
    answers_repeat=True,
    # Without a penalty a small model's greedy replies fall into loops, which any speculation would predict.
    repetition_penalty=1.1,
)
