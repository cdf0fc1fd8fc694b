import json

import pytest

from stemloop.envs.retail import Shop
from stemloop.envs.retail.env import Retail
from stemloop.errors import InputError

PROSE = {"error", "denial_reason", "note", "subject", "estimated_processing"}


def without_prose(value):
    if isinstance(value, list):
        return [without_prose(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    prose = PROSE | ({"reason"} if value.get("action") == "shipping_credit" else set())
    counted = {key: len(value[key]) for key in ("special_rules", "warnings") if key in value}
    return {k: bool(v) if k in prose else without_prose(v) for k, v in value.items()} | counted


@pytest.fixture
def tables():
    return Retail().generate_tasks("train", 1, 0)[0].info["shop"]


def test_the_golden_calls(folder, rows):
    files = {"base": "retail_db.json", "extra": "retail_db_extra.json"}
    shops = {name: Shop.load(folder / file) for name, file in files.items()}
    golden = rows("tool_calls_golden.jsonl")
    assert len(golden) == 400
    for row in golden:
        reply = shops[row["db"]].call(row["tool"], row["arguments"])
        assert without_prose(reply) == without_prose(row["result"]), row


@pytest.mark.parametrize("value", [None, 7, [[]], {"a": 1}, "[" * 100_000, "\ud800"], ids=type)
def test_no_value_crashes_a_tool(tables, value):
    ((order, record),) = tables["orders"].items()
    item = record["line_items"][0]["item_id"]
    good = {"order_id": order, "item_id": item, "reason": "", "sku": "", "resolution_summary": ""}
    steps = [
        {"item_id": item, "action": action, key: value}
        for action in ("refund", "exchange", "deny")
        for key in ("item_id", "action", "reason", "exchange_sku")
    ]
    changes = [{key: value} for key in [*good, "items"]] + [{"items": [step]} for step in steps]
    for name in Retail().tools:
        for change in changes:
            assert json.dumps(Shop(tables).call(name, good | {"items": []} | change))[0] == "{"


def test_a_bom_and_line_endings_make_no_difference(tables, tmp_path):
    text = json.dumps(tables, indent=1)
    (tmp_path / "a.json").write_bytes(text.encode())
    (tmp_path / "b.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Shop.load(tmp_path / "a.json").digest == Shop.load(tmp_path / "b.json").digest


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('{"customers"', "{customers", "not valid JSON"),
        ('"orders"', '"sales"', "has no orders"),
        ('"qty": 1', '"qty": "one"', r"line_items\[0\]: qty must be a number"),
        ('"delivered"', '"deliverd"', "write the status as 'delivered'"),
        ('"discount_pct": 0', '"discount_pct": 150', "must be from 0 to 100"),
        ('"qty": 1', '"qty": NaN', "has no qty"),
        ('"promised_delivery_date": "2026', '"promised_delivery_date": "26', "must be a date"),
        ('"fulfillment": {"L', '"fulfillment": {"X', r"fulfillment\.L\d+ must be an object"),
    ],
)
def test_a_bad_database_is_named_with_its_fault(tables, tmp_path, old, new, cause):
    (tmp_path / "db.json").write_text(json.dumps(tables).replace(old, new))
    with pytest.raises(InputError, match=rf"db\.json: .*{cause}"):
        Shop.load(tmp_path / "db.json")


def test_bad_options(tmp_path):
    with pytest.raises(InputError, match=r"can't read .*none\.json"):
        Retail(tmp_path / "none.json")
    with pytest.raises(InputError, match="did you mean 'published'"):
        Retail(grader="publish")
