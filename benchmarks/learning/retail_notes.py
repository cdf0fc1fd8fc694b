"""A scripted retail teacher that thinks aloud, in a working note before each call.

A small model can copy, and choose from what it has just written, long before it learns to relate
distant parts of a conversation. So each note repeats, word for word, what the next choice needs.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

from stemloop.envs.retail.answers import ActionLine, read_lines
from stemloop.envs.retail.labels import customer_message
from stemloop.envs.retail.prompt import CALCULATE, DETAILS, POLICY, STATUS, STOCK, SUBMIT
from stemloop.envs.retail.reasons import mentions
from stemloop.envs.retail.scripted_agents import (
    WHICH_ITEM,
    WHICH_ORDER,
    Case,
    Plan,
    Steps,
    decide,
    open_case,
    parse_wishes,
    settle,
    write_answer,
)
from stemloop.envs.retail.templates import VAGUE
from stemloop.records import Task, Trace

REQUESTS, RULINGS = ("First", "Second"), ("Verdict", "Also")


def item_by_item(task: Task) -> Steps[str]:
    """The expert, but it settles each request before the next, so all take the same steps."""
    case, plans = (yield from open_case(task)), []
    for wish in case.wishes:
        plans += yield from settle(case.order, (yield from decide(case, [wish])))
    return write_answer(plans) or (WHICH_ITEM if case.order else WHICH_ORDER)


def with_notes(task: Task, trace: Trace, products: Iterable[str]) -> Trace:
    """`products` are the names in the shop, for a customer who gives no order."""
    if not trace.reply:  # two exchanges take one turn more than there are
        return trace
    replies = [m["content"] for m in trace.messages if m["role"] == "tool"]
    notes = Notes(task, trace, _case(task, replies), products).turns(replies)
    messages = [
        m | {"content": f"{next(notes)}\n{m['content']}".strip()} if m["role"] == "assistant" else m
        for m in trace.messages
    ]
    return replace(trace, messages=messages)


def _case(task: Task, replies: list[str]) -> Case:
    moves = open_case(task)
    try:
        for reply in [None, *replies]:
            moves.send(reply)
    except StopIteration as end:
        return end.value
    raise ValueError(f"the episode of {task.id} does not begin as the expert's does")


def _pair(labels: tuple[str, str], texts: Iterable[str]) -> list[str]:
    return [f"{label} {text}." for label, text in zip(labels, [*texts, "none"], strict=False)]


def _request(wish: Plan, name: str) -> str:
    detail = f"size {wish.sku.rpartition('-')[2]}" if wish.sku else wish.reason
    return f"{name}: {wish.verb}, {detail}"


class Notes:
    def __init__(self, task: Task, trace: Trace, case: Case, products: Iterable[str]) -> None:
        self.case, self.calls, message = case, trace.tool_calls, customer_message(task)
        known = [item["product_name"] for item in case.items] or dict.fromkeys(products)
        vague = [word.title() for word in VAGUE["train"] if mentions(message, word)]
        self.names = [name for name in known if mentions(message, name)] or vague[:1] or ["Item"]
        self.heard = parse_wishes(
            [{"product_name": n, "product_id": ""} for n in self.names], message
        )
        wishes = {wish.id: wish for wish in case.wishes}
        checked = [call["arguments"]["item_id"] for call in self.calls if call["name"] == POLICY]
        self.wishes = [wishes.get(item, case.wishes[0]) for item in checked]
        self.requests = _pair(REQUESTS, map(self._found, self.wishes, checked))
        self.lines = read_lines(trace.reply, borrow=False)
        said = [text.removeprefix("Action: ").rstrip(".") for text in trace.reply.splitlines()]
        self.rulings = _pair(RULINGS, said)

    def _found(self, wish: Plan, item: str) -> str:
        name = wish.item["product_name"]
        return _request(wish, f"{name if name in self.names else self.names[0]}={item}")

    def turns(self, replies: list[str]) -> Iterator[str]:
        heard = _pair(REQUESTS, (_request(w, w.item["product_name"]) for w in self.heard))
        yield " ".join([f"Order {self.case.order or 'unknown'}.", *heard])
        at, credit, following = -1, 0.0, [*(call["name"] for call in self.calls), None][1:]
        for call, text, then in zip(self.calls, replies, following, strict=True):
            name, reply, parts = call["name"], json.loads(text), []
            if name == DETAILS and "items" in reply:
                has = ", ".join(f"{i['product_name']}={i['item_id']}" for i in reply["items"])
                found = self.requests if self.case.wishes else [f"First {self.names[0]}=?"]
                parts += [f"Has {has}.", *found]
            elif name == STATUS:
                parts.append(self.requests[0])
            elif name == POLICY:
                at, credit = at + 1, reply["shipping_credit"]
                verb = "exchange" if then == STOCK else self.lines[at].verb
                allowed = " ".join(reply["eligible_actions"])
                choice = f"Allowed {allowed}. Wants {self.wishes[at].verb}, gets {verb}."
                parts += [self.requests[at], choice]
            elif name == STOCK:
                parts.append(_stock(reply, self.lines[at]))
            elif name == CALCULATE:
                total = reply["summary"]["total_resolution_amount"]
                parts += [f'"total_resolution_amount":{total}.', self.rulings[at]]
            if name in (POLICY, STOCK) and then == CALCULATE:
                parts += self._before_pricing(at, credit)
            elif name in (POLICY, STOCK, SUBMIT) and then != STOCK:
                parts += self._item_done(at)
            yield " ".join(parts)

    def _before_pricing(self, at: int, credit: float) -> list[str]:
        ruling, verb = self.rulings[at].partition(" Amount")[0], self.lines[at].verb
        action = "refund" if verb == "cancel" else verb
        if not self.case.adds_credit:
            return [ruling, f'"action":"{action}"']
        if not credit:
            return [ruling, f'"shipping_credit":0.0, so "action":"{action}"']
        # 10.0 ends in the same tokens as 0.0, so words must tell them apart.
        late = f'"shipping_credit":{credit:.0f} late, add shipping_credit'
        return [ruling, f'{late} as "action":"shipping_credit"']

    def _item_done(self, at: int) -> list[str]:
        if at:
            return self.rulings[::-1]
        return [self.rulings[0], self.requests[1], *self.rulings[1:] * (len(self.lines) == 1)]


def _stock(reply: dict, line: ActionLine) -> str:
    """Each word follows from the one before it."""
    parts = [f'"in_stock":{json.dumps(reply.get("in_stock"))}']
    if reply.get("in_stock") is False:
        others = reply["alternatives"]
        parts.append(f"sold out, {others[0]['sku']}" if line.verb == "exchange" else "out_of_stock")
    return f"{' '.join(parts)} {line.verb}."
