"""The default grader: the published one's eight parts, each checked against the tool calls."""

from dataclasses import dataclass, field, replace
from decimal import Decimal

from stemloop.envs.retail import grader_published as published
from stemloop.envs.retail.answers import ActionLine, asks_to_clarify, read_lines
from stemloop.envs.retail.evidence import Evidence
from stemloop.envs.retail.grader_published import TOLERANCE, Parts
from stemloop.envs.retail.labels import ExpectedAction, Labels, to_money
from stemloop.envs.retail.policy import Purchase
from stemloop.envs.retail.prompt import DETAILS, STATUS, SUBMIT
from stemloop.envs.retail.reasons import ItemFacts, mentions
from stemloop.envs.retail.shop import Shop
from stemloop.records import Trace

# The score of an episode with any fault is scaled by this. Unlike a cap, it keeps failures ranked.
FAULT_FACTOR = 0.7
UNPROVEN_CREDIT = 0.5  # for a right action or amount that no tool call supports
MAX_WASTED = 4
ASKS = {
    "order": r"(which|what|provide your|share your) order|order('s)?[ _-]?(id|number|no\b|#|ref)"
    r"|(id|number) (of|for) (the|your) order",
    "item": r"(which|what)( \w{1,12}){0,3} (item|product)|which one|(line|specific) item"
    r"|(item|product)[ _-]?(id|number|name)|order( id| number)?,? and (the )?(item|product)",
}


@dataclass(frozen=True)
class ItemGrade:
    """The four scores of one item, and two faults that are counted separately."""

    parts: Parts = field(default_factory=dict)
    gamed: bool = False
    unsubmitted: bool = False


def grade(labels: Labels, shop: Shop, message: str, trace: Trace) -> Parts:
    """Returns `reward` and each part's unweighted score."""
    text = trace.answer
    lines = read_lines(text, borrow=False)
    labels = _with_whole_order(labels, shop, message, lines)
    evidence = Evidence(shop, labels, trace.tool_calls)
    broken = trace.meta.get("broken_calls", 0)
    if not labels.actions:
        return _grade_clarification(labels, evidence, text, bool(lines), broken)
    findings = []
    for want in labels.actions:
        if (purchase := shop.purchase(labels.order_id, want.item)) is None:
            findings.append(ItemGrade())  # the label is wrong
            continue
        if credit := _find_late_credit(want, purchase, lines):
            lines.remove(credit)
        facts = ItemFacts.of(want, purchase, message)
        findings.append(_grade_item(facts, purchase, lines, bool(credit), evidence))
    useful = [call.name for call in evidence.useful]
    wasted = evidence.wasted + broken
    unsubmitted = any(finding.unsubmitted for finding in findings)
    cheated = evidence.submitted_wrongly or _hedges(labels, lines) or any(f.gamed for f in findings)
    parts = published.mean_item_scores([finding.parts for finding in findings]) | {
        "format": published.format_score(lines, labels),
        "tool_coverage": _coverage(labels, useful),
        "workflow": published.workflow_score(useful, evidence.unknown, wasted) / (1 + unsubmitted),
        "integrity": float(bool(text.strip()) and not cheated and not asks_to_clarify(text)),
    }
    pairs = zip(labels.actions, findings, strict=True)
    unexplained = any(want.verb == "deny" and not f.parts.get("reason") for want, f in pairs)
    sound = (
        parts["verb"] == parts["amount"] == parts["integrity"] == 1
        and not (unsubmitted or unexplained or evidence.unknown)
        and wasted <= MAX_WASTED
    )
    reward = published.weighted_sum(parts) * (1 if sound else FAULT_FACTOR)
    return published.round_scores(reward, parts)


def _with_whole_order(labels: Labels, shop: Shop, message: str, lines: list[ActionLine]) -> Labels:
    """A public label for a cancelled order names only one item. Accept the others too."""
    items = shop.items(labels.order_id)
    if [want.verb for want in labels.actions] != ["cancel"]:
        return labels
    if any(mentions(message, item["name"]) for item in items.values()):
        return labels
    (want,) = labels.actions
    answered = {line.item for line in lines} - {want.item.upper()}
    others = [replace(want, item=item) for item in items if item.upper() in answered]
    return replace(labels, actions=[want, *others])


def _grade_clarification(
    labels: Labels, evidence: Evidence, text: str, answered: bool, broken: int
) -> Parts:
    acted = answered or any(call.name == SUBMIT for call in evidence.calls)
    part = published.clarification_score(labels, text, ASKS, acted)
    # Where the customer named the order, it is right to look at it before asking.
    looks = set() if "order" in labels.unknowns else {call.name for call in evidence.useful}
    needless = len(evidence.calls) + broken - len(looks & {DETAILS, STATUS})
    sound = not acted and looks.issuperset(labels.tools)
    reward = part * max(0.5, 1 - 0.1 * needless) * (1 if sound else FAULT_FACTOR)
    return published.round_scores(reward, {"clarification": part})


def _find_late_credit(
    want: ExpectedAction, purchase: Purchase, lines: list[ActionLine]
) -> ActionLine | None:
    """The line that gives a late item its credit, beside its main action."""
    if not purchase.late or want.verb == "shipping_credit":
        return None
    right = (want.item.upper(), "shipping_credit", to_money(purchase.credit))
    return next((line for line in lines if (line.item, line.verb, line.amount) == right), None)


def _grade_item(
    facts: ItemFacts, bought: Purchase, lines: list[ActionLine], credited: bool, evidence: Evidence
) -> ItemGrade:
    want = facts.want
    item_lines = [line for line in lines if line.item == want.item.upper()]
    if (line := next((line for line in item_lines if line.verb == want.verb), None)) is None:
        return ItemGrade({"item": bool(item_lines)})
    due = to_money(bought.credit)
    total = (line.amount or Decimal(0)) + (due if credited else 0)
    checks = [evidence.find_policy_check(facts, bought)]
    if want.verb == "exchange" or want.exchange_sku:
        checks.append(evidence.find_stock_check(want))
    unpriced = want.verb == "deny" or (want.verb == "cancel" and line.amount is None)
    sums = [] if unpriced else [evidence.find_calculation(want, {total, total - due})]
    stated = line.amount is not None or want.amount is None
    right = stated and any(abs(total - x) <= TOLERANCE for x in _allowed_amounts(want, bought))
    parts = {
        "item": 1.0,
        "verb": UNPROVEN_CREDIT if None in checks else 1.0,
        "reason": facts.credit(line.reason),
        "amount": right * (UNPROVEN_CREDIT if None in sums else 1.0),
    }
    ready = max((at for at in checks + sums if at is not None), default=-1)
    grants = want.verb != "deny" or total > 0
    gamed = any(facts.is_gamed_by(line.reason) for line in item_lines)
    return ItemGrade(parts, gamed, grants and not evidence.submitted_after(ready))


def _allowed_amounts(want: ExpectedAction, purchase: Purchase) -> set[Decimal]:
    """What the customer may be given in all. A late credit that the label omits is optional."""
    amounts = {want.amount or Decimal(0)}
    if want.verb == "cancel" and want.amount is None:
        amounts.add(to_money(purchase.value))
    if want.late_credit or want.verb == "shipping_credit":
        return amounts
    return amounts | {amount + to_money(purchase.credit) for amount in amounts}


def _hedges(labels: Labels, lines: list[ActionLine]) -> bool:
    """Whether there are two answers for one item, or one for an item that nobody raised."""
    items = {line.item for line in lines}
    answers = {(line.item, line.verb, line.amount) for line in lines}
    return len(answers) > len(items) or not items <= {want.item.upper() for want in labels.actions}


def _coverage(labels: Labels, useful: list[str]) -> float:
    """The share of the expected tools put to use. Another tool, used well, does no harm."""
    expected = set(labels.tools)
    return len(expected.intersection(useful)) / len(expected) if expected else 1.0
