"""A support ticket goes in, and the name of a queue comes out."""

from faker import Faker

from benchmarks.real_work.tasks.task import Example, Task, day, phrase, product

_SYSTEM_PROMPT = """\
You route the support tickets of an online home goods shop. Read the ticket and answer with the name of one \
queue, and nothing else.
- billing: charges, invoices and payment methods
- shipping: late, lost or misdirected parcels
- returns: sending an item back, exchanges and damaged goods
- account_access: passwords, sign-in and two-factor codes
- technical_issue: faults in the website or the app
- product_question: sizes, materials and stock, before a purchase
- cancellation: stopping an order or a membership
- privacy_request: personal data and marketing consent"""

_TICKETS = {
    "billing": (
        "[I was|My card was|We got] [charged|billed] [twice|${amount} too much|again] for the {item}.",
        "[Could you send|I still need|Our accountant wants] [an invoice|a tax receipt] for order {order}.",
        "There is a [charge|payment|fee] of ${amount} on my statement from {day} that I [don't recognize|"
        "can't explain].",
        "[How do I|I'd like to] [switch to PayPal|pay with another card|pay the ${amount} in instalments]?",
    ),
    "shipping": (
        "[My|The|Our] {item} [was due|should have come] on {day} and [still isn't here|never showed up].",
        "Tracking for {order} [has been stuck|has shown the parcel|says it is] "
        "in {city} [for days|all week].",
        "The [courier|driver] [left|dropped] my [parcel|box] at {street}, which is not my address.",
        "[Where is|Any news on|When will you deliver] the {item} I [ordered|bought] on {day}?",
    ),
    "returns": (
        "The {item} [arrived|came|turned up] [cracked|scratched|dented|with a part missing] and I want "
        "[a replacement|to send it back].",
        "[Can I|I'd like to|Is it too late to] [exchange|swap] the {item} from order {order} for another?",
        "[I need|Please email me] a return label, the {item} [doesn't fit|is the wrong color|smells odd].",
    ),
    "account_access": (
        "I [can't|am unable to] [log in|sign in] as {email} [since {day}|any more|on my new phone].",
        "The [password reset link|verification code] [never arrives|has always expired|goes to {email}].",
        "[My|Our] account [got locked|is blocked] after [a few|three|too many] wrong passwords.",
    ),
    "technical_issue": (
        "The [app|site|checkout page|search] [crashes|freezes|goes blank] when I [open|click on] the {item}.",
        "I [get|keep seeing] error {code} in [Firefox|Safari|Chrome|the Android app] [since {day}|today].",
        "[Photos|Reviews|The filters|The buttons] [won't load|overlap|flicker] on my [tablet|laptop|phone].",
    ),
    "product_question": (
        "[What is|Can you tell me] the [weight|height|material|warranty] of the {item}? I may buy one.",
        "[Will|When will] the {item} be back in stock[| before {day}| at the {city} store]?",
        "[Is|Before I order, is] the {item} [safe for children|easy to clean|sold in other colors]?",
    ),
    "cancellation": (
        "Please [cancel|stop|call off] order {order}, I [changed my "
        "mind|ordered by mistake|found it cheaper].",
        "I [want|have decided] to [end|quit|cancel] my [membership|subscription] [before {day}|right away].",
        "[Don't send|No need to ship] the {item} after all, we [no longer need it|are moving to {city}].",
    ),
    "privacy_request": (
        "[Delete|Please erase|Send me a copy of] [all|the] [data|personal details] you hold on {email}.",
        "I never agreed to [marketing emails|these texts|tracking cookies], "
        "[take me off your list|opt me out].",
        "[Who|Which companies] [did you share|do you sell] my [address|phone number|details] [with|to]?",
    ),
}
_BACKGROUND = (
    "",
    "I've [been a customer|shopped with you] for {years} years and [this is a first|usually all is fine].",
    "I [called|wrote|tried the chat] on {day} but [nobody answered|got cut off|heard nothing back].",
    "My [sister|neighbor|colleague|landlord] {friend} [recommended you|said to write here].",
    "[Sorry if this is the wrong place.|Quick one.|Not sure who handles this.|Writing from {city}.]",
)
_ENDINGS = (
    "",
    "[Thanks|Regards|Best|Cheers|Thank you], {name}",
    "[Please help.|Can someone look into it?|It's rather urgent.|No rush.] {name}",
    "[You can reach me at|Call me on|My number is] {phone}.",
)


def _draw(fake: Faker) -> Example:
    queue = fake.random.choice(list(_TICKETS))
    values = {
        "item": product(fake),
        "order": fake.bothify("#####"),
        "amount": fake.random.randint(5, 400),
        "code": fake.random.randint(400, 599),
        "years": fake.random.randint(2, 12),
        "day": day(fake),
        "city": fake.city(),
        "street": fake.street_address(),
        "email": fake.email(),
        "phone": fake.numerify("555-01##"),
        "name": fake.name(),
        "friend": fake.first_name(),
    }
    parts = (("[||Hi,|Hello,|Good morning.|Hey there,|Dear team,]",), _BACKGROUND, _TICKETS[queue], _ENDINGS)
    return Example(" ".join(filter(None, (phrase(fake, *part, **values) for part in parts))), queue)


ROUTING = Task("routing", _SYSTEM_PROMPT, _draw, training_size=320, batch_size=8, answers_repeat=True)
