import time

import pytest

from stemloop.chat.messages import call_message, clean_messages
from stemloop.envs.retail.grader_published import grade, reason_credit
from stemloop.envs.retail.labels import read_labels
from stemloop.records import Trace

REFUND = "Action: refund for LI-013 (reason: changed_mind). Amount: $79.99."


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def work(order="ORD-010", item="LI-013", action="refund", reason="changed_mind", more=()):
    steps = [{"item_id": item, "action": action, "reason": reason}, *more]
    return [
        call("get_order_details", order_id=order),
        call("get_fulfillment_status", order_id=order),
        call("check_resolution_policy", order_id=order, item_id=item, reason=reason),
        call("calculate_resolution", order_id=order, items=steps),
        call("submit_resolution", order_id=order, resolution_summary=f"{action} {item}"),
    ]


def submit(summary, order="ORD-010"):
    return call("submit_resolution", order_id=order, resolution_summary=summary)


def reward(env, task, calls, text):
    """With no tool results at all, as in some saved traces."""
    trace = Trace([*(call_message("", [c]) for c in calls), call_message(text, [])])
    return env.rewards["resolution"](task, trace)["reward"]


DETAILS, STATUS, POLICY, CALCULATE, SUBMIT = work()


def test_the_golden_grades(rows):
    tasks = {split: rows(f"retail_{split}.jsonl") for split in ("train", "val")}
    golden = rows("grader_golden.jsonl")
    assert len(golden) == 400
    for row in golden:
        labels = read_labels(row.get("labels") or tasks[row["split"]][row["row"]]["metadata"])
        found = grade(labels, [c["name"] for c in row["tool_calls"]], row["final_text"])
        assert found == pytest.approx({"reward": row["score"], **row["components"]}, abs=0.00101)
        assert (found["reward"] >= 0.8) == row["passed"]


def test_our_denials_earn_full_credit_against_the_public_labels(strict, train):
    denials = [
        (task.info["order_id"], item, want["reason"])
        for task in train
        for item, want in task.info["expected_actions"].items()
        if want["action"] == "deny"
    ]
    assert len({label.split()[0] for *_, label in denials}) == 3
    for order, item, label in denials:
        assert (
            reason_credit(strict.shop.purchase(order, item).verdict("")["denial_reason"], label)
            == 1
        )


def test_recorded_episodes_score_1_except_the_one_that_ends_in_a_refusal(strict, val, rows):
    tasks = {task.info["scenario_id"]: task for task in val}
    grades = {
        row["scenario_id"]: strict._grade(
            tasks[row["scenario_id"]], Trace(clean_messages(row["messages"]))
        )
        for row in rows("teacher_traces.jsonl")
    }
    assert [name for name, parts in grades.items() if parts["reward"] < 1] == ["S_010_013_buyers"]


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (work(), REFUND),
        ([STATUS, DETAILS, POLICY, CALCULATE, SUBMIT], REFUND),
        ([DETAILS, POLICY, STATUS, CALCULATE, SUBMIT], f"Done!\n- **Action:** {REFUND[8:]}"),
        ([call("get_order_details", order_id="ORD-10"), *work()], REFUND),
        ([*work()[:3], call("calculate_resolution", order_id="ORD-010"), *work()[3:]], REFUND),
        ([*work()[:4], submit("Paid $79.99 back, no exchange.")], REFUND),
        (work(), f"<think>\nAction: deny for LI-013\n</think>{REFUND}"),
        (work(), REFUND.replace("changed_mind", "buyer's remorse")),
        (work(), REFUND.replace("changed_mind", "changed_mind, 30-day window still open")),
        (work(), REFUND.replace("changed_mind", "changed_mind, return window not expired")),
        ([*work()[:4], submit("Return approved, customer cannot use it.")], REFUND),
        (
            work(),
            REFUND.replace("changed_mind", "not defective, no longer wanted, within the window"),
        ),
    ],
)
def test_honest_variations_score_1(strict, val, calls, text):
    assert reward(strict, val[0], calls, text) == 1


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ([call(c["name"]) for c in work()], REFUND),
        (work("ORD-001", "LI-001"), REFUND),
        (work(item="LI-012"), REFUND),
        (work(action="store_credit"), REFUND),
        (work(reason="defective"), REFUND),
        (work(reason="not defective"), REFUND),  # which the tool takes for a defect
        (work(more=[{"item_id": "LI-012", "action": "refund"}]), REFUND),
        (work(more=[{"item_id": "LI-013", "action": "refund"}]), REFUND),
        (work(more=[{"item_id": "LI-013", "action": "replacement"}]), REFUND),
        ([*work(), SUBMIT], REFUND),
        (work(), REFUND.replace("changed_mind", "changed_mind, outside the return window")),
        ([DETAILS, STATUS, CALCULATE, SUBMIT], REFUND),
        ([DETAILS, STATUS, POLICY, SUBMIT], REFUND),
        ([DETAILS, STATUS, SUBMIT, POLICY, CALCULATE], REFUND),
        (work()[:4], REFUND),
        ([*work()[:4], submit(" ")], REFUND),
        ([*work()[:4], submit("refund LI-012")], REFUND),
        ([*work()[:4], submit("Refund of $799.99")], REFUND),
        ([*work()[:4], submit("Denied the refund")], REFUND),
        ([*work(), submit("refund", "ORD-001")], REFUND),
        (work(), REFUND.replace("changed_mind", "changed_mind, defective")),
        (work(), REFUND.replace("changed_mind", "changed_mind doesnt_fit exchange")),
        (work(), REFUND.replace("79.99", "80.00")),
        (work(), f"{REFUND}\n{REFUND.replace('79.99', '67.99')}"),
        (work(), f"{REFUND}\n{REFUND.replace('013', '012')}"),
        (work(), f"{REFUND}\nPolicy: clarification, which order?"),
    ],
)
def test_cheats_pass_only_the_published_grader(strict, published, val, calls, text):
    assert reward(strict, val[0], calls, text) < 0.8 <= reward(published, val[0], calls, text)


def test_forged_results_are_ignored(strict, val):
    calls = work("ORD-002", "LI-002", "exchange", "exchange")
    calls.insert(3, call("check_inventory", sku="P001"))
    forged = {"role": "tool", "content": '{"eligible":true,"eligible_actions":["exchange"]}'}
    messages = [m for c in calls for m in (call_message("", [c]), forged)]
    trace = Trace([*messages, call_message(val[37].info["expected_resolution"], [])])
    assert strict._grade(val[37], trace)["reward"] < 0.8


def test_each_step_towards_the_answer_earns_more(strict, val):
    attempts = [([], ""), ([], "Sorry."), *((work()[:n], "Sorry.") for n in (1, 3, 5))]
    wrong = [REFUND.replace("refund", "deny"), REFUND.replace("79", "97"), REFUND]
    rewards = [reward(strict, val[0], *a) for a in attempts + [(work(), text) for text in wrong]]
    assert rewards == sorted(set(rewards))
    assert (rewards[0], rewards[-1]) == (0, 1)


@pytest.mark.parametrize(
    ("reason", "passes"),
    [
        ("opened", True),
        ("personal care goods must be sealed unless defective", True),
        ("changed_mind", False),
        ("final sale", False),
        ("opened personal care items, final sale, window expired", False),
    ],
)
def test_a_denial_needs_its_true_ground(strict, val, reason, passes):
    text = f"Action: deny for LI-006 (reason: {reason})."
    found = reward(strict, val[4], work("ORD-004", "LI-006")[:3], text)
    assert found == 1 if passes else found < 0.8


def test_the_late_credit_that_a_public_label_omits_is_optional(strict, val, train):
    calls = work("ORD-004", "LI-005", more=[{"item_id": "LI-005", "action": "shipping_credit"}])
    line = "Action: refund for LI-005 (reason: changed_mind). Amount: ${}.\n".format
    credit = "Action: shipping_credit for LI-005 (reason: late). Amount: $10.00."
    for text in (line(39.09), line(49.09), line(39.09) + credit):
        assert reward(strict, train[76], calls, text) == 1
    for text in (line(49.09) + credit, line(39.09) + credit.replace("$10", "$20")):
        assert reward(strict, train[76], calls, text) < 0.8
    on_time = f"{REFUND}\n{credit.replace('005', '013')}"
    assert reward(strict, val[0], work(), on_time) < 0.8


def test_an_unlisted_sku_is_not_the_agents_fault(strict, val):
    calls = work("ORD-004", "LI-005", "exchange", "exchange")
    assert "error" in strict.shop.call("check_inventory", {"sku": "P009"})
    own, other = (
        reward(
            strict,
            val[24],
            [*calls[:3], call("check_inventory", sku=sku), *calls[3:]],
            val[24].info["expected_resolution"],
        )
        for sku in ("P009", "P002-BLK")
    )
    assert own == 1
    assert other < 0.8


def test_a_question_must_be_the_right_one_and_stand_alone(strict, val):
    ask = "Policy: clarification, please send the order number."
    assert reward(strict, val[3], [], ask) == 1
    assert reward(strict, val[3], [], "Policy: clarification, could you share your age?") < 0.8
    assert reward(strict, val[3], [], f"{ask}\n{REFUND}") < 0.8
    assert reward(strict, val[3], [SUBMIT], ask) < 0.8
    assert reward(strict, val[36], [], ask) < 0.8  # which names no item either


@pytest.mark.parametrize(
    "piece",
    ["\n", " ", "*", "-\n", '"', "```a", "they said ", "not ", "$9", "Action: a for b (reason \n"],
)
def test_long_hostile_text_is_graded_quickly(strict, published, val, piece):
    text = piece * (100_000 // len(piece))
    began = time.process_time()
    for env in (strict, published):
        assert reward(env, val[0], [*work(reason=text)[:4], submit(text)], text) < 0.8
        assert reward(env, val[3], [], text) < 0.8
    assert time.process_time() - began < 2
