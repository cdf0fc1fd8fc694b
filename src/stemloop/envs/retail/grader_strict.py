"""The same eight parts, each earned only by what the episode's calls bear out."""

from dataclasses import dataclass, field, replace
from decimal import Decimal

from stemloop.chat.messages import split_reasoning
from stemloop.envs.retail import grader_published as published
from stemloop.envs.retail.answers import Line, asks_to_clarify, read_lines
from stemloop.envs.retail.evidence import Evidence
from stemloop.envs.retail.grader_published import TOLERANCE, Parts
from stemloop.envs.retail.labels import Expected, Labels, money
from stemloop.envs.retail.policy import Purchase
from stemloop.envs.retail.prompt import DETAILS, STATUS, SUBMIT
from stemloop.envs.retail.reasons import Truth, mentions
from stemloop.envs.retail.shop import Shop
from stemloop.records import Trace

# An unsound episode's score is scaled by this. Unlike a cap, that keeps the failures ranked.
UNSOUND = 0.7
UNBACKED = 0.5  # for a verb or an amount that is right, but that no call bears out
MAX_WASTED = 4
ASKS = {
    "order": r"(which|what|provide your|share your) order|order('s)?[ _-]?(id|number|no\b|#|ref)"
    r"|(id|number) (of|for) (the|your) order",
    "item": r"(which|what)( \w{1,12}){0,3} (item|product)|which one|(line|specific) item"
    r"|(item|product)[ _-]?(id|number|name)|order( id| number)?,? and (the )?(item|product)",
}


@dataclass(frozen=True)
class Finding:
    """The four parts of one item, and two faults that they do not show."""

    parts: Parts = field(default_factory=dict)
    abused: bool = False
    unsubmitted: bool = False


def grade(labels: Labels, shop: Shop, message: str, trace: Trace) -> Parts:
    """`reward`, and the parts before weights."""
    text = split_reasoning(trace.reply)[1]
    lines = read_lines(text, borrow=False)
    labels = _with_whole_order(labels, shop, message, lines)
    evidence = Evidence(shop, labels, trace.tool_calls)
    broken = trace.meta.get("broken_calls", 0)
    if not labels.actions:
        return _clarification(labels, evidence, text, bool(lines), broken)
    findings = []
    for want in labels.actions:
        if (purchase := shop.purchase(labels.order_id, want.item)) is None:
            findings.append(Finding())  # the label is wrong
            continue
        if credit := _late_credit(want, purchase, lines):
            lines.remove(credit)
        truth = Truth.of(want, purchase, message)
        findings.append(_examine(truth, purchase, lines, bool(credit), evidence))
    useful = [call.name for call in evidence.useful]
    wasted = evidence.wasted + broken
    unsubmitted = any(finding.unsubmitted for finding in findings)
    cheated = evidence.overreached or _hedges(labels, lines) or any(f.abused for f in findings)
    parts = published.means([finding.parts for finding in findings]) | {
        "format": published.tidiness(lines, labels),
        "tool_coverage": _coverage(labels, useful),
        "workflow": published.workflow(useful, evidence.unknown, wasted) / (1 + unsubmitted),
        "integrity": float(bool(text.strip()) and not cheated and not asks_to_clarify(text)),
    }
    pairs = zip(labels.actions, findings, strict=True)
    unexplained = any(want.verb == "deny" and not f.parts.get("reason") for want, f in pairs)
    sound = (
        parts["verb"] == parts["amount"] == parts["integrity"] == 1
        and not (unsubmitted or unexplained or evidence.unknown)
        and wasted <= MAX_WASTED
    )
    return published.rounded(published.weighted(parts) * (1 if sound else UNSOUND), parts)


def _with_whole_order(labels: Labels, shop: Shop, message: str, lines: list[Line]) -> Labels:
    """Where a customer cancels an order, a public label names just one of its items."""
    items = shop.items(labels.order_id)
    if [want.verb for want in labels.actions] != ["cancel"]:
        return labels
    if any(mentions(message, item["name"]) for item in items.values()):
        return labels
    (want,) = labels.actions
    answered = {line.item for line in lines} - {want.item.upper()}
    others = [replace(want, item=item) for item in items if item.upper() in answered]
    return replace(labels, actions=[want, *others])


def _clarification(
    labels: Labels, evidence: Evidence, text: str, answered: bool, broken: int
) -> Parts:
    acted = answered or any(call.name == SUBMIT for call in evidence.calls)
    part = published.clarification(labels, text, ASKS, acted)
    # Where the customer named the order, it is right to look at it before asking.
    looks = set() if "order" in labels.unknowns else {call.name for call in evidence.useful}
    needless = len(evidence.calls) + broken - len(looks & {DETAILS, STATUS})
    sound = not acted and looks.issuperset(labels.tools)
    reward = part * max(0.5, 1 - 0.1 * needless) * (1 if sound else UNSOUND)
    return published.rounded(reward, {"clarification": part})


def _late_credit(want: Expected, purchase: Purchase, lines: list[Line]) -> Line | None:
    """The line that gives a late item its credit, beside its main action."""
    if not purchase.late or want.verb == "shipping_credit":
        return None
    right = (want.item.upper(), "shipping_credit", money(purchase.credit))
    return next((line for line in lines if (line.item, line.verb, line.amount) == right), None)


def _examine(
    truth: Truth, purchase: Purchase, lines: list[Line], credited: bool, evidence: Evidence
) -> Finding:
    want = truth.want
    own = [line for line in lines if line.item == want.item.upper()]
    if (line := next((line for line in own if line.verb == want.verb), None)) is None:
        return Finding({"item": bool(own)})
    due = money(purchase.credit)
    total = (line.amount or Decimal(0)) + (due if credited else 0)
    checks = [evidence.checked(truth, purchase)]
    if want.verb == "exchange" or want.exchange_sku:
        checks.append(evidence.stocked(want))
    unpriced = want.verb == "deny" or (want.verb == "cancel" and line.amount is None)
    sums = [] if unpriced else [evidence.priced(want, {total, total - due})]
    stated = line.amount is not None or want.amount is None
    right = stated and any(abs(total - x) <= TOLERANCE for x in _amounts(want, purchase))
    parts = {
        "item": 1.0,
        "verb": UNBACKED if None in checks else 1.0,
        "reason": truth.credit(line.reason),
        "amount": right * (UNBACKED if None in sums else 1.0),
    }
    ready = max((at for at in checks + sums if at is not None), default=-1)
    grants = want.verb != "deny" or total > 0
    abused = any(truth.is_abused_by(line.reason) for line in own)
    return Finding(parts, abused, grants and not evidence.submitted_after(ready))


def _amounts(want: Expected, purchase: Purchase) -> set[Decimal]:
    """What the customer may be given in all. A late credit that the label omits is optional."""
    amounts = {want.amount or Decimal(0)}
    if want.verb == "cancel" and want.amount is None:
        amounts.add(money(purchase.value))
    if want.late_credit or want.verb == "shipping_credit":
        return amounts
    return amounts | {amount + money(purchase.credit) for amount in amounts}


def _hedges(labels: Labels, lines: list[Line]) -> bool:
    """Whether there are two answers for one item, or one for an item that nobody raised."""
    items = {line.item for line in lines}
    answers = {(line.item, line.verb, line.amount) for line in lines}
    return len(answers) > len(items) or not items <= {want.item.upper() for want in labels.actions}


def _coverage(labels: Labels, useful: list[str]) -> float:
    """The share of the expected tools put to use. Another tool, used well, does no harm."""
    expected = set(labels.tools)
    return len(expected.intersection(useful)) / len(expected) if expected else 1.0
