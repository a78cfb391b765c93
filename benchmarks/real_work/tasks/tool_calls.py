"""A request to an office assistant goes in, and a call of one of four tools comes out."""

import json

from faker import Faker

from benchmarks.real_work.tasks.task import Example, Json, Task, day, phrase, product
from benchmarks.schemas import record

_SYSTEM_PROMPT = """\
You are the assistant of a small company's staff. Answer each request with exactly one tool call. Take the \
arguments from the request, and write times on the 24-hour clock."""

_TEXT = {"type": "string"}
_INTEGER = {"type": "integer"}


def _tool(name: str, description: str, **parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": record(**parameters)}
    return {"type": "function", "function": function}


_TOOLS = (
    _tool("schedule_meeting", "Book a meeting.", person=_TEXT, topic=_TEXT, date=_TEXT, time=_TEXT),
    _tool("send_message", "Send a chat message to a colleague.", recipient=_TEXT, text=_TEXT),
    _tool("search_hotels", "Find rooms for a trip.", city=_TEXT, check_in=_TEXT, nights=_INTEGER),
    _tool("order_supplies", "Buy for the office.", item=_TEXT, quantity=_INTEGER, urgent={"type": "boolean"}),
)


def call_text(name: str, arguments: Json) -> str:
    """A call as the chat template writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _subject(fake: Faker) -> str:
    return phrase(
        fake,
        "the {client} [contract|invoice|proposal|audit|renewal|complaint|demo|shipment]",
        "the [hiring|marketing|travel|security|training|pricing|launch|sales] [plan|budget|review|report]",
        client=fake.last_name(),
    )


def _meeting(fake: Faker) -> Example:
    hour, minutes = fake.random.randint(8, 18), fake.random.choice(("00", "00", "15", "30", "45"))
    arguments = {
        "person": f"{fake.first_name()} {fake.last_name()}",
        "topic": _subject(fake),
        "date": day(fake),
        "time": f"{hour:02}:{minutes}",
    }
    text = phrase(
        fake,
        "[Set up|Book|Please arrange] [a meeting|a call|some time] with {person} on {date} at {clock} "
        "[about|to discuss|to go over] {topic}.",
        "I [need|want|have] to talk to {person} about {topic}. [Try|How about|Make it] {clock} on {date}.",
        "On {date}, [put|add] {topic} in my calendar for {clock}, [and invite|together with] {person}.",
        clock=f"{(hour - 1) % 12 + 1}:{minutes} {'am' if hour < 12 else 'pm'}".replace(":00", ""),
        **arguments,
    )
    return Example(text, call_text("schedule_meeting", arguments))


def _message(fake: Faker) -> Example:
    note = phrase(
        fake,
        "{subject} [is ready|needs another look|was approved|is on hold|has moved] [as of|until|since] {day}",
        "I [have read|can't find|just sent|will finish|have doubts about] {subject}",
        "my [train|flight|taxi] to {city} is [late|cancelled|about to leave|stuck]",
        subject=_subject(fake),
        day=day(fake),
        city=fake.city(),
    )
    arguments = {"recipient": fake.first_name(), "text": note}
    text = phrase(
        fake,
        "[Tell|Please tell|Remind|Warn] {recipient} that {text}.",
        "[Can you|Could you|Would you] let {recipient} know that {text}?",
        '[Message|Ping|Write to] {recipient}[:| and say| with] "{text}"',
        **arguments,
    )
    return Example(text, call_text("send_message", arguments))


def _hotel(fake: Faker) -> Example:
    arguments = {"city": fake.city(), "check_in": day(fake), "nights": fake.random.randint(2, 14)}
    text = phrase(
        fake,
        "[Find me|Look for|I need] a [hotel|room|place to stay] in {city} for "
        "{nights} nights from {check_in}.",
        "I [arrive|land|get] in {city} on {check_in} and stay {nights} nights. "
        "[Where can I sleep|Any rooms]?",
        "[We visit|I'm seeing] {client} on {check_in}, so [book|check] {nights} nights in {city}.",
        client=fake.company(),
        **arguments,
    )
    return Example(text, call_text("search_hotels", arguments))


def _supplies(fake: Faker) -> Example:
    arguments = {"item": product(fake), "quantity": fake.random.randint(2, 60), "urgent": fake.boolean()}
    haste = (
        "[It's urgent.|We need them today.|As fast as you can.]" if arguments["urgent"] else "[|No hurry.]"
    )
    text = phrase(
        fake,
        "[Order|Buy|Get us] {quantity} [more of the|of the|x] {item} for the [lobby|kitchen|new hires]. "
        + haste,
        "{person} [asked for|says we need] the {item}, [so get|please order] {quantity}. " + haste,
        person=fake.first_name(),
        **arguments,
    )
    return Example(text, call_text("order_supplies", arguments))


def _draw(fake: Faker) -> Example:
    example: Example = fake.random.choice((_meeting, _message, _hotel, _supplies))(fake)
    return example


TOOL_CALLS = Task("tool-calls", _SYSTEM_PROMPT, _draw, training_size=160, batch_size=2, tools=_TOOLS)
