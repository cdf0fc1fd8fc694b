"""The expert on a bad day: one mistake per episode, of a kind found in production logs."""

import random
from dataclasses import replace

from stemloop.envs.retail.answers import write_line
from stemloop.envs.retail.expert import (
    Case,
    Moves,
    Plan,
    answer,
    decide,
    open_case,
    price,
    settle,
    submit,
)
from stemloop.envs.retail.labels import message_of
from stemloop.records import Task

EARLY = 0.4  # the share of mistakes that are made before the policy has spoken


def blunderer(task: Task) -> Moves[str]:
    rng = random.Random(f"{task.id} {message_of(task)!a}")
    case = yield from open_case(task)
    if not case.order:  # makes something up rather than ask
        return write_line("refund", f"L{rng.randrange(10, 100)}", "changed_mind", None)
    if not case.wishes:  # guesses the item
        guess = Plan(rng.choice(case.items), "refund", "changed_mind")
        return answer((yield from settle(case.order, [guess])))
    mistake = _before_the_policy if rng.random() < EARLY else _after_the_policy
    return answer((yield from mistake(case, rng)))


def _before_the_policy(case: Case, rng: random.Random) -> Moves[list[Plan]]:
    first, *rest = case.wishes
    others = [item for item in case.items if all(item is not wish.item for wish in case.wishes)]
    possible = {
        "skips the check": True,
        "takes the wrong item": bool(others),
        "invents a defect": first.reason != "defective",
        "forgets an item": bool(rest),
    }
    match rng.choice([mistake for mistake, can in possible.items() if can]):
        case "skips the check":
            return (yield from settle(case.order, case.wishes))
        case "takes the wrong item":
            rest.insert(0, replace(first, item=rng.choice(others), sku=None))
        case "invents a defect":
            rest.insert(0, replace(first, reason="defective"))
    return (yield from settle(case.order, (yield from decide(case, rest))))


def _after_the_policy(case: Case, rng: random.Random) -> Moves[list[Plan]]:
    plans = yield from decide(case, case.wishes)
    i = rng.randrange(len(plans))
    if plans[i].verb == "deny":  # ignores the denial
        plans[i] = case.wishes[i]
        return (yield from settle(case.order, plans))
    mistake = rng.choice(["refuses", "never submits", "misquotes"])
    if mistake == "refuses":
        plans[i] = replace(plans[i], verb="deny", reason="outside the return window")
    plans = yield from price(case.order, plans)
    if mistake != "never submits":
        yield from submit(case.order, plans)
    if mistake == "misquotes":  # the list price, or that with tax on top
        listed = plans[i].item["unit_price"] * plans[i].item["quantity"]
        right = plans[i].amount is None or abs(listed - (plans[i].amount or 0)) < 1
        plans[i] = replace(plans[i], amount=listed * 1.08 if right else listed)
    return plans
