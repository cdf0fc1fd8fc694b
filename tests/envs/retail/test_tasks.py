import json
from collections import Counter, defaultdict

import pytest

from stemloop.envs.loading import read_tasks
from stemloop.envs.retail import templates as wordings
from stemloop.envs.retail.env import Retail
from stemloop.envs.retail.generator import DIFFICULTIES, OUTCOMES, REQUESTS
from stemloop.envs.retail.scripted_agents import parse_wish
from stemloop.errors import InputError
from stemloop.formats.traces import hash_tasks, task_to_row


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_public_rows_load_with_their_families(val, train):
    assert (len(val), len(train)) == (62, 270)
    assert [(task.id, task.cluster) for task in val[:4]] == [
        (i, "S_010_013_change") for i in "0123"
    ]
    assert len(val[0].tools) == 6


def test_public_rows_need_their_own_database(folder, generated, val, tmp_path):
    source = str(folder / "retail_val.jsonl")
    with pytest.raises(InputError, match=r"line 1: .*db=PATH"):
        read_tasks(Retail(), source)
    with pytest.raises(InputError, match="'ORD-010', is not in"):
        read_tasks(Retail(saved(tmp_path / "db.json", [generated[0].info["shop"]])), source)
    other = read_tasks(Retail(folder / "retail_db_extra.json"), source)
    assert hash_tasks(other) != hash_tasks(val)


def test_generated_rows_load_back_equal(generated, tmp_path):
    assert (
        read_tasks(Retail(), saved(tmp_path / "t.jsonl", map(task_to_row, generated))) == generated
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"expected_actions": None}, "has no expected_actions"),
        ({"expected_actions": {"L1": "refund"}}, "L1 must be an object"),
        ({"expected_amounts": {"L1_refund": "ten"}}, "must be a number"),
        ({"shop": {"orders": {}}}, "has no customers"),
    ],
)
def test_a_bad_row_is_blamed(generated, tmp_path, change, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_tasks(Retail(), saved(tmp_path / "t.jsonl", [task_to_row(generated[0]) | change]))


def test_a_seed_fixes_the_tasks_whatever_their_number(generated):
    assert (
        Retail().generate_tasks("train", 5, 0)
        == generated[:5]
        != Retail().generate_tasks("train", 5, 1)
    )


def test_outcomes_are_balanced_and_labels_bear_them_out(generated):
    pairs = Counter((task.info["outcome"], task.info["difficulty"]) for task in generated)
    assert pairs == {(outcome, level): 2 for outcome in OUTCOMES for level in DIFFICULTIES}
    assert {len(task.info["expected_actions"]) for task in generated} == {0, 1, 2}
    for task in generated:
        outcome = task.info["outcome"].replace("out_of_stock", "refund")
        verbs = [want["action"] for want in task.info["expected_actions"].values()]
        assert any(map(outcome.startswith, verbs or ["clarification"]))
    assert len({json.dumps([task.messages[0], task.tools]) for task in generated}) == 1


def test_splits_share_no_order_and_no_wording():
    orders = [
        {t.info["order_id"] for t in Retail().generate_tasks(s, 200, 0)}
        for s in Retail.generated_splits
    ]
    assert len(set().union(*orders)) == sum(map(len, orders))
    tables = [*wordings.REQUESTS.values(), wordings.ORDERS, wordings.GREETINGS, wordings.VAGUE]
    texts = [text for table in tables for split in table.values() for text in split if text]
    assert len(set(texts)) == len(texts)


def test_the_expert_understands_every_wording():
    for request, splits in wordings.REQUESTS.items():
        for text in (text for texts in splits.values() for text in texts):
            wish = parse_wish({"product_id": "COAT"}, text.format(item="coat", size="M"))
            assert (wish.verb, wish.reason) == REQUESTS[request][:2], text
            assert wish.sku == ("COAT-M" if request == "swap" else None)


def test_no_request_gives_its_outcome_away():
    seen = defaultdict(Counter)
    for task in Retail().generate_tasks("test", 440, 0):
        if len(task.info["expected_actions"]) == 1:
            wish = parse_wish({"product_id": ""}, task.messages[1]["content"])
            seen[wish.verb, wish.reason][task.info["outcome"]] += 1
    assert len(seen) == len(REQUESTS)
    assert all(len(outcomes) > 1 for outcomes in seen.values())
    assert sum(max(c.values()) for c in seen.values()) < 0.6 * sum(c.total() for c in seen.values())
