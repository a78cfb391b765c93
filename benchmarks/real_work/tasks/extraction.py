"""A customer's message goes in, and the order that it places comes out as JSON under a schema."""

import json

from faker import Faker

from benchmarks.real_work.tasks.task import Example, Task, day, phrase, product
from benchmarks.schemas import record

_SYSTEM_PROMPT = """\
You turn customers' messages into orders for a wholesaler of home goods. Reply with one JSON object and no \
other text. Its keys are customer (the sender's full name), company (or null), items (a list of objects with \
product and quantity), city (where to deliver), deliver_by (month and day, or null) and express (true only \
if the customer asks for fast shipping). Copy names as they are written, give quantities as numbers, and \
never guess a value that the message does not state."""

_TEXT = {"type": "string"}
_OPTIONAL_TEXT = {"type": ["string", "null"]}
_SCHEMA = record(
    customer=_TEXT,
    company=_OPTIONAL_TEXT,
    items={"type": "array", "items": record(product=_TEXT, quantity={"type": "integer"})},
    city=_TEXT,
    deliver_by=_OPTIONAL_TEXT,
    express={"type": "boolean"},
)
_NUMBER_WORDS = {2: "two", 3: "three", 4: "four", 5: "five", 6: "six", 10: "ten", 12: "a dozen"}
_ASIDES = (
    "",
    "[The last batch|Our previous order] [sold out quickly|was just right|came a bit late].",
    "[We are|I'm] [refitting the shop|opening a second branch|stocking up for the season].",
    "[Your colleague|My partner] {other} [gave me this address|has the catalogue|will sign for it].",
    "[Same terms as usual.|Let me know if anything is sold out.|Hope you are well.]",
)


def _line(fake: Faker, name: str, quantity: int) -> str:
    count = _NUMBER_WORDS.get(quantity, quantity)
    patterns = (
        "{count} [of the|units of the|of your] {name}",
        "{quantity} x {name}",
        "{name} (qty {quantity})",
    )
    return phrase(fake, *patterns, count=count, quantity=quantity, name=name)


def _draw(fake: Faker) -> Example:
    draw = fake.random
    quantities = [draw.randint(2, draw.choice((12, 200))) for _ in range(draw.choice((1, 1, 2, 2, 3)))]
    items = [(product(fake), quantity) for quantity in quantities]
    order = {
        "customer": f"{fake.first_name()} {fake.last_name()}",
        "company": fake.company() if fake.boolean(60) else None,
        "items": [{"product": name, "quantity": quantity} for name, quantity in items],
        "city": fake.city(),
        "deliver_by": day(fake) if fake.boolean(60) else None,
        "express": fake.boolean(35),
    }
    details = [
        "[Ship|Send|Deliver] [it|everything|the lot] to [|our store in|the warehouse in] {city}.",
        "[We need it by|It must arrive by|The deadline is|No later than] {deliver_by}."
        if order["deliver_by"]
        else "",
        "[Express, please.|Use your fastest shipping.|We'll pay for overnight delivery.]"
        if order["express"]
        else "[||Standard shipping is fine.|No need for express.]",
        draw.choice(_ASIDES),
    ]
    draw.shuffle(details)
    sender = "{customer}[ from| at| with|,] {company}" if order["company"] else "{customer}"
    body = "[Please send|I'd like to order|We need|Put us down for|Could we get] {lines}. " + " ".join(
        details
    )
    text = phrase(
        fake,
        f"[Hi,|Hello,|Good afternoon,] [this is|it's|my name is] {sender}. {body}",
        f"[|Hi!|Dear sales team,|Morning all.] {body} [Thanks|Regards|Best wishes], {sender}",
        lines=draw.choice((" and ", ", plus ", ", ")).join(_line(fake, *item) for item in items),
        other=fake.first_name(),
        **order,
    )
    return Example(text, json.dumps(order))


EXTRACTION = Task("extraction", _SYSTEM_PROMPT, _draw, training_size=80, batch_size=2, schema=_SCHEMA)
