"""The task that no change to the server was tuned to. Do not read on if you are tuning speculation.

A question about a company's data goes in, and an SQL query comes out.
"""

from faker import Faker

from benchmarks.real_work.tasks.task import Example, Task, phrase, product

_SYSTEM_PROMPT = """\
You write SQLite queries for a company's analysts. Answer each question with one query and no explanation. \
The database has these tables:
customers(id, name, city, state, signup_year, credit_limit)
orders(id, customer_id, product, quantity, total, status, order_year)
employees(id, name, job_title, office, salary, hire_year)
Use only these columns, put text values in single quotes, and end the query with a semicolon."""

# For each table: its numeric columns with their wordings, and its conditions as (wording, SQL).
_MEASURES = {
    "customers": {"credit_limit": "credit limit"},
    "orders": {"total": "[total|value]", "quantity": "quantity"},
    "employees": {"salary": "[salary|pay]"},
}
_GROUPS = {"customers": ("city", "state"), "orders": ("product", "status"), "employees": ("office",)}
_CONDITIONS = {
    "customers": (
        ("[in|living in|based in] the city of {city}", "city = '{city}'"),
        ("[in|from] {state}", "state = '{state}'"),
        ("who [signed up|joined] after {year}", "signup_year > {year}"),
        ("with a credit limit [over|above|of more than] {amount}", "credit_limit > {amount}"),
    ),
    "orders": (
        ("[for|of] the {item}", "product = '{item}'"),
        ("[that are|marked as] {status}", "status = '{status}'"),
        ("[placed|made] in {year}", "order_year = {year}"),
        ("worth [under|less than] {amount}", "total < {amount}"),
        ("[placed|made] by {name}", "customer_id IN (SELECT id FROM customers WHERE name = '{name}')"),
    ),
    "employees": (
        ("[at|in] the {city} office", "office = '{city}'"),
        ("[working as|with the title] {job}", "job_title = '{job}'"),
        ("hired before {year}", "hire_year < {year}"),
        ("[earning|paid] at least {amount}", "salary >= {amount}"),
    ),
}
_QUESTIONS = (
    ("[How many|Count the|What is the number of] {rows}?", "SELECT COUNT(*) FROM {source};"),
    ("[List|Show me|Pull up|I need] [all|the] {rows}.", "SELECT * FROM {source};"),
    (
        "[What is|Give me|Work out] the [average|mean] {measure} of {rows}.",
        "SELECT AVG({column}) FROM {source};",
    ),
    ("[Find|What's] the [highest|largest] {measure} among {rows}.", "SELECT MAX({column}) FROM {source};"),
    (
        "[Show|Get|Which are] the top {limit} {rows}, [by|ranked by] {measure}.",
        "SELECT * FROM {source} ORDER BY {column} DESC LIMIT {limit};",
    ),
    (
        "[For each|Per|By] {group}, [add up|sum] the {measure} of {rows}.",
        "SELECT {group}, SUM({column}) FROM {source} GROUP BY {group};",
    ),
)


def _draw(fake: Faker) -> Example:
    draw = fake.random
    table = draw.choice(list(_CONDITIONS))
    values = {
        "city": fake.city(),
        "state": fake.state(),
        "name": f"{fake.first_name()} {fake.last_name()}",
        "job": fake.job().partition(",")[0].replace("'", ""),
        "item": product(fake),
        "status": draw.choice(("pending", "shipped", "refunded", "cancelled", "delivered")),
        "year": draw.randint(2005, 2025),
        "amount": draw.randint(2, 900) * draw.choice((10, 100)),
    }
    conditions = draw.sample(_CONDITIONS[table], draw.choice((1, 2, 2, 3)))
    wordings = " and ".join(phrase(fake, wording, **values) for wording, _ in conditions)
    where = " AND ".join(sql.format(**values) for _, sql in conditions)
    column, measure = draw.choice(list(_MEASURES[table].items()))
    shared = {"group": draw.choice(_GROUPS[table]), "limit": draw.randint(3, 25)}
    question, query = draw.choice(_QUESTIONS)
    opening = "[|||Quick question.|For the board meeting:|Finance is asking.|One more, please.] "
    text = phrase(
        fake, opening + question, rows=f"{table} {wordings}", measure=phrase(fake, measure), **shared
    )
    return Example(text, query.format(source=f"{table} WHERE {where}", column=column, **shared))


HELD_OUT = Task("held-out", _SYSTEM_PROMPT, _draw, training_size=200, batch_size=4)
