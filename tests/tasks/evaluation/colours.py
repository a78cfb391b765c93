"""A small data set in each of TRL's forms."""

THINGS = ["sky", "grass", "old door", "sea at noon", "fox", "night train", "lemon", "wet slate roof"]
COLOURS = ["blue", "green", "red", "a deep blue", "red", "black", "yellow", "grey, or nearly black"]
PLAIN = [
    {"prompt": f"The {thing} is", "completion": f" {c}"} for thing, c in zip(THINGS, COLOURS, strict=True)
]
CHATS = [
    {
        "prompt": [{"role": "user", "content": f"What colour is the {thing}?"}],
        "completion": [{"role": "assistant", "content": colour}],
    }
    for thing, colour in zip(THINGS, COLOURS, strict=True)
]


def pairs(rows, shift):
    """Each row's reply is chosen over another row's."""
    others = rows[shift:] + rows[:shift]
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(rows, others, strict=True)
    ]
