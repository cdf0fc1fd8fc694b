"""What a task expects, read from the fields of the public rows, which generated rows share."""

from dataclasses import dataclass
from decimal import Decimal

from stemloop.envs.retail.shop_schema import require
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
class Expected:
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
    """With no `actions`, the right answer is the question in `resolution`."""

    order_id: str | None
    actions: list[Expected]
    tools: list[str]
    resolution: str

    @property
    def unknowns(self) -> list[str]:
        """What the question must ask for."""
        return [thing for thing in ("order", "item") if thing in self.resolution.lower()]


def read_labels(info: Json) -> Labels:
    """Raises ValueError if they are no good."""
    require(info, FIELDS, "the row")
    amounts = info.get("expected_amounts") or {}
    require(amounts, {f"{key}?": "a number" for key in amounts}, "expected_amounts")
    actions = []
    for item, action in info["expected_actions"].items():
        require(action, ACTION, f"expected_actions.{item}")
        own = (
            money(x) for key, x in amounts.items() if key.startswith(f"{item}_") and x is not None
        )
        actions.append(
            Expected(
                item,
                action["action"].lower(),
                action.get("reason") or "",
                next(own, None),
                action.get("customer_reason") or "",
                action.get("exchange_sku"),
                bool(action.get("late_credit")),
            )
        )
    tools = [str(name) for name in info.get("expected_tools") or []]
    return Labels(info.get("order_id"), actions, tools, info.get("expected_resolution") or "")


def money(value: float) -> Decimal:
    return Decimal(str(value))


def message_of(task: Task) -> str:
    return "\n".join(m["content"] for m in task.messages if m["role"] == "user")
