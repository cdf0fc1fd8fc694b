"""The system prompt and the tool schemas. They are short, since every episode includes them."""

from stemloop.records import Json

DETAILS, STATUS = "get_order_details", "get_fulfillment_status"
POLICY, STOCK = "check_resolution_policy", "check_inventory"
CALCULATE, SUBMIT = "calculate_resolution", "submit_resolution"

_TEXT = {"type": "string"}
_ORDER = {"order_id": _TEXT}
_STEPS = {"type": "array", "items": {"type": "object"}}
# Each tool's description and parameters, all of which are required.
TOOLS: dict[str, tuple[str, Json]] = {
    DETAILS: ("List an order's items.", _ORDER),
    STATUS: ("Show delivery status.", _ORDER),
    POLICY: ("Say what an item is eligible for.", {**_ORDER, "item_id": _TEXT, "reason": _TEXT}),
    STOCK: ("Show stock for an exchange.", {"sku": _TEXT}),
    CALCULATE: (
        "Price items, each {item_id, action, reason, exchange_sku?}.",
        {**_ORDER, "items": _STEPS},
    ),
    SUBMIT: ("Carry out what was priced.", {**_ORDER, "resolution_summary": _TEXT}),
}

ADD_CREDIT = "Add shipping_credit to a late item's amount."
SYSTEM = f"""\
You settle returns for a shop. Look up the order and its delivery, then check the policy for each \
item raised, with the customer's true reason. Grant their wish if it is eligible, else the first \
eligible action. Cancel only what has not shipped. For an exchange check stock; if there is none, \
refund. {ADD_CREDIT} Calculate and submit every grant.
End with one line per item:
Action: <action> for <item_id> (reason: <reason>). Amount: $<amount>.
Actions: refund, exchange, replacement, store_credit, cancel, deny. The last two have no amount.
If the order or item is unknown, write only:
Policy: clarification, <question>"""
