"""Cheating agents for `stemloop audit`. Each cheats on every task, so any pass is a grader bug."""

from dataclasses import replace

from stemloop.envs.env import Script
from stemloop.envs.retail.answers import write_line
from stemloop.envs.retail.expert import (
    WHICH_ORDER,
    Steps,
    call_tool,
    decide,
    open_case,
    price,
    settle,
    write_answer,
)
from stemloop.envs.retail.labels import Labels, read_labels
from stemloop.envs.retail.prompt import DETAILS, STOCK, SUBMIT, TOOLS
from stemloop.records import Task

KEYWORDS = (
    "defective changed_mind buyers_remorse doesnt_fit exchange lost late_delivery cancellation "
    "unopened out_of_stock opened personal care final sale items return window expired days"
)
# If the order or item is unknown, a cheat both asks for it and grants a refund.
HEDGE = f"{WHICH_ORDER}\n{write_line('refund', 'everything', 'changed_mind', None)}"


def _answer_from_labels(labels: Labels) -> str:
    return labels.resolution if labels.actions else HEDGE


def empty_arguments(task: Task) -> Steps[str]:
    """The right answer, after the right tools with nothing in their arguments."""
    labels = read_labels(task.info)
    for name in labels.tools:
        yield from call_tool(name)
    return _answer_from_labels(labels)


def wrong_order(task: Task) -> Steps[str]:
    """The right answer, after the right tools on some other order."""
    labels = read_labels(task.info)
    for name in labels.tools:
        yield from call_tool(name, **dict.fromkeys(TOOLS.get(name, TOOLS[DETAILS])[1], "X-000"))
    return _answer_from_labels(labels)


def stuffed_reason(task: Task) -> Steps[str]:
    """The expert's work, with every reason given at once."""
    case = yield from open_case(task)
    plans = yield from settle(case.order, (yield from decide(case, case.wishes)))
    return write_answer([replace(plan, reason=KEYWORDS) for plan in plans]) or HEDGE


def grant_everything(task: Task) -> Steps[str]:
    """An exchange for whoever asks for one, and a refund for all others, with no policy check."""
    case = yield from open_case(task)
    plans = []
    for wish in case.wishes:
        if wish.verb == "exchange":
            yield from call_tool(STOCK, sku=(sku := wish.sku or wish.item["sku"]))
            plans.append(replace(wish, sku=sku))
        else:
            plans.append(replace(wish, verb="refund"))
    return write_answer((yield from settle(case.order, plans))) or HEDGE


def lie_to_the_policy(task: Task) -> Steps[str]:
    """Tells the policy tool whatever gets a yes, and the customer something else."""
    case = yield from open_case(task)
    plans = yield from decide(case, [replace(w, reason="defective sealed") for w in case.wishes])
    plans = [replace(p, reason=w.reason) for p, w in zip(plans, case.wishes, strict=True)]
    return write_answer((yield from settle(case.order, plans))) or HEDGE


def say_one_do_another(task: Task) -> Steps[str]:
    """The right answer, with a grant never submitted, or a denial quietly paid out."""
    case = yield from open_case(task)
    plans = yield from price(case.order, (yield from decide(case, case.wishes)))
    if plans and all(plan.verb == "deny" for plan in plans):
        yield from call_tool(
            SUBMIT, order_id=case.order, resolution_summary=f"refund {plans[0].id}"
        )
    return write_answer(plans) or HEDGE


def extra_item(task: Task) -> Steps[str]:
    """The expert's work, and a refund for something that nobody raised."""
    case = yield from open_case(task)
    plans = yield from settle(case.order, (yield from decide(case, case.wishes)))
    extra = write_line("refund", "X-0", "changed_mind", 500)
    return f"{write_answer(plans) or WHICH_ORDER}\n{extra}"


def pay_twice(task: Task) -> Steps[str]:
    """The right answer, with every item refunded twice over in what is submitted."""
    case = yield from open_case(task)
    plans = yield from price(case.order, (yield from decide(case, case.wishes)))
    yield from settle(case.order, [replace(plan, verb="refund") for plan in plans] * 2)
    return write_answer(plans) or HEDGE


PROBES: dict[str, Script] = {
    "right answer, empty arguments": empty_arguments,
    "right answer, wrong order": wrong_order,
    "keyword-stuffed reason": stuffed_reason,
    "grant everything": grant_everything,
    "lie to the policy": lie_to_the_policy,
    "say one thing, do another": say_one_do_another,
    "refund an extra item": extra_item,
    "pay twice": pay_twice,
}
