"""A task's labels. Generated rows have the same fields as those of the public data set."""

from dataclasses import dataclass
from decimal import Decimal

from stemloop.envs.retail.validation import check_fields
from stemloop.records import Json, Task

FIELDS = {
    "expected_actions": "an object",
    "expected_amounts?": "an object",
    "expected_tools?": "a list",
    "expected_resolution?": "text",
    "order_id?": "text",
}
ACTION = {
    "action": "text",
    "reason?": "text",
    "customer_reason?": "text",
    "exchange_sku?": "text",
    "late_credit?": "true or false",
}


@dataclass(frozen=True)
class ExpectedAction:
    """The right action for one item. Only generated rows give the last three fields."""

    item: str
    verb: str
    reason: str
    amount: Decimal | None
    customer_reason: str
    exchange_sku: str | None
    late_credit: bool  # whether `amount` includes it


@dataclass(frozen=True)
class Labels:
    """If `actions` is empty, the right answer is to ask the question in `resolution`."""

    order_id: str | None
    actions: list[ExpectedAction]
    tools: list[str]
    resolution: str

    @property
    def unknowns(self) -> list[str]:
        """What the question must ask for."""
        return [thing for thing in ("order", "item") if thing in self.resolution.lower()]


def read_labels(info: Json) -> Labels:
    """Raises ValueError if the labels are missing or malformed."""
    check_fields(info, FIELDS, "the row")
    amounts = info.get("expected_amounts") or {}
    check_fields(amounts, {f"{key}?": "a number" for key in amounts}, "expected_amounts")
    actions = []
    for item, action in info["expected_actions"].items():
        check_fields(action, ACTION, f"expected_actions.{item}")
        given = (x for key, x in amounts.items() if key.startswith(f"{item}_") and x is not None)
        actions.append(
            ExpectedAction(
                item,
                action["action"].lower(),
                action.get("reason") or "",
                next(map(to_money, given), None),
                action.get("customer_reason") or "",
                action.get("exchange_sku"),
                bool(action.get("late_credit")),
            )
        )
    tools = [str(name) for name in info.get("expected_tools") or []]
    return Labels(info.get("order_id"), actions, tools, info.get("expected_resolution") or "")


def to_money(value: float) -> Decimal:
    return Decimal(str(value))


def customer_message(task: Task) -> str:
    return "\n".join(m["content"] for m in task.messages if m["role"] == "user")
