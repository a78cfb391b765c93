"""Measures a generating model: its loss on the gold reply, its preference in a pair, and its greedy reply."""

import tokenwire
from tokenwire._cli.commands.evaluation.answers import answer_in
from tokenwire._cli.commands.evaluation.calls import Calls
from tokenwire._cli.commands.evaluation.held_out import Answered
from tokenwire._cli.commands.evaluation.measure import EXACT_MATCH, PREFERENCE_ACCURACY, Measure

_SPARE_TOKENS = 16  # the same text can be tokenized in a longer way


async def measure_reply(calls: Calls, example: Answered) -> Measure:
    args, figures, margin, reply = calls.model.args, dict[str, float](), 0.0, None
    score, *others = (await calls.score(candidates=example.replies, **example.keywords)).scores
    # An adapter may have its own end token, which is the last of a raw completion's.
    own_end = () if "messages" in example.keywords else score.token_ids[-1:]
    end_ids = {*calls.model.info.eos_token_ids, *own_end}.intersection(score.token_ids)
    gold = answer_in(example.gold, [await calls.text_of(token_id) for token_id in end_ids])
    if others:
        margin = score.logprob - others[0].logprob
        figures[PREFERENCE_ACCURACY] = margin > 0
    if args.metric or not (args.loss_only or others):
        reply, is_whole = await _greedy_reply(calls, example, score)
        figures[EXACT_MATCH] = is_whole and reply == gold
    return Measure(-score.logprob, score.token_count, figures, gold, reply, margin)


async def _greedy_reply(calls: Calls, example: Answered, gold: tokenwire.CandidateScore) -> tuple[str, bool]:
    """The reply's answer, and whether the model ended it."""
    model, is_chat = calls.model, "messages" in example.keywords
    # A reply that outgrows the gold one cannot match it, but a user's metric needs all of it.
    is_open = model.args.metric or (model.info.supports_thinking and is_chat)
    reply = await calls.generate(
        **example.keywords,
        temperature=0,
        echo_prompt=False,
        truncation="refuse",
        max_new_tokens=model.args.max_new_tokens or (None if is_open else gold.token_count + _SPARE_TOKENS),
        separate_reasoning=is_chat,
    )
    is_cut = reply.summary.finish_reason in ("max_tokens", "context_full")
    if is_cut and is_open:
        calls.note("a reply was cut by its limit, and is no exact match; see --max-new-tokens")
    return answer_in(reply.message), not is_cut
