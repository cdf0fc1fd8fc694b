"""Gains that are no gains."""

import json
from pathlib import Path

import pytest
from mock_endpoint import asked, reply
from support import write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app

LOCAL = {"config": {"temperature": 0, "max_new_tokens": 64}}


def right(body):
    return reply(str(int(asked(body)) // 2 * 2))


def gate_of(server, baseline, **options):
    """A candidate that is always right, against a baseline that gives these replies."""
    server.answer = right
    server.evaluate(out="new", model_name="new")
    server.answer = baseline
    server.evaluate(**{"out": "old", "model_name": "old"} | options)
    return sl.gate(candidate="new", baseline="old")


def test_a_verdict_names_its_baseline_and_keeps_its_notes(server):
    found = gate_of(server, reply("wrong"), seed=1)
    assert found["verdict"] == "pass" and found["pass_rate"]["difference"] == 1
    assert json.loads(Path("new/gate.json").read_text())["notes"] == [
        "seed is 0 for the candidate, and 1 for the baseline"
    ]
    shown = CliRunner().invoke(app, ["gate", "--candidate=new", "--baseline=old"]).stdout
    assert (
        "baseline: old\n" in shown and "pass rate 0.0% -> 100.0%" in shown and "note: seed" in shown
    )


@pytest.mark.parametrize(
    ("answer", "options", "cause"),
    [
        (reply("Let me", finish="length"), {}, "12 of the baseline's episodes were cut off"),
        (reply("wrong"), {"temperature": 1}, "sampled hotter"),
        (reply("wrong"), {"request": {"temperature": 1}}, "sampled hotter"),
        (reply("wrong"), {"model_name": "new", "max_new_tokens": 4}, "the same model"),
        (reply("wrong"), {"model_name": "new", "request": {"max_tokens": 4}}, "the same model"),
    ],
)
def test_a_win_over_a_hampered_baseline_is_no_pass(server, answer, options, cause):
    found = gate_of(server, answer, **options)
    assert found["verdict"] == "inconclusive" and cause in found["reasons"][0]


def test_a_host_that_takes_no_temperature_is_noted(server):
    found = gate_of(server, reply("wrong"), request={"temperature": None})
    assert found["verdict"] == "pass" and "its host's own temperature" in found["notes"][-1]


def test_an_answer_key_is_a_file_and_no_secret(server):
    Path("g.py").write_text(
        "import stemloop\nenv = lambda answer_key: stemloop.Env(rewards={'r': lambda a, b: 1})"
    )
    for out in "ab":
        Path(key := f"the-answers-of-{out}.txt").touch()
        server.evaluate(env="g.py:env", env_args={"answer_key": key}, out=out)
    with pytest.raises(sl.InputError, match="different graders"):
        sl.gate(candidate="a", baseline="b")


def test_a_reply_that_a_filter_withheld_is_not_a_wrong_one(server):
    withheld = reply("", finish="content_filter")
    found = gate_of(server, lambda body: right(body) if asked(body) == "0" else withheld)
    assert found["verdict"] == "inconclusive" and found["baseline"]["errors"] == 11


def folder(path, rows, sha256=None, **config):
    path.mkdir()
    write_jsonl(path / "traces.jsonl", [{"task_id": i, **row} for i, row in enumerate(rows)])
    summary = {"model": {"sha256": sha256}, "config": LOCAL["config"] | config} if sha256 else {}
    (path / "summary.json").write_text(json.dumps(summary))
    return path


@pytest.mark.parametrize(
    ("text", "config", "verdict"),
    [
        ("and so on, and so", {}, "pass"),
        ("and so on, and so", {"max_new_tokens": 63}, "inconclusive"),
        ("and so on, and so", {"max_turns": 1}, "inconclusive"),
        ("<think>First, the", {}, "inconclusive"),
    ],
)
def test_a_local_baseline_that_rambles_to_the_same_limit_has_lost(tmp_path, text, config, verdict):
    cut = {"reward": 0, "status": "truncated", "messages": [{"role": "assistant", "content": text}]}
    new = folder(tmp_path / "new", [{"reward": 1}] * 12, "a", max_turns=None)
    old = folder(tmp_path / "old", [cut] * 12, "b", **{"max_turns": None} | config)
    assert sl.gate(candidate=new, baseline=old)["verdict"] == verdict


@pytest.mark.parametrize(
    ("solved", "options", "verdict"),
    [
        (40, {}, "fail"),
        (54, {}, "inconclusive"),
        (54, {"max_drop": 0.02}, "pass"),
        (55, {}, "pass"),
    ],
)
def test_a_better_format_does_not_make_up_for_a_lower_pass_rate(tmp_path, solved, options, verdict):
    def rows(count, format_reward):
        return [{"reward": (i < count) + format_reward, "passed": i < count} for i in range(100)]

    new, old = folder(tmp_path / "new", rows(solved, 0.5)), folder(tmp_path / "old", rows(55, 0))
    found = sl.gate(candidate=new, baseline=old, **options)
    assert found["interval"][0] > 0 and found["verdict"] == verdict
    assert ("the pass rate fell" in found["reasons"][0]) == (verdict != "pass")


def test_luck_does_not_make_a_model_better_than_itself(tmp_path):
    new = folder(tmp_path / "new", [{"reward": 1}] * 12, "a", seed=1)
    old = folder(tmp_path / "old", [{"reward": 0}] * 12, "a", seed=2)
    assert sl.gate(candidate=new, baseline=old)["verdict"] == "inconclusive"
    assert sl.gate(candidate=new, baseline=old, min_gain=-0.1)["verdict"] == "pass"


def test_crashing_the_reward_does_not_beat_low_rewards(server):
    def cost(task, trace):
        return -1.0 - int(trace.reply)

    server.answer = lambda body: reply("0" if asked(body) == "0" else "garbage")
    server.evaluate(env=cost, out="new", model_name="new")
    server.answer = reply("5")
    server.evaluate(env=cost, out="old", model_name="old")
    found = sl.gate(candidate="new", baseline="old")
    assert found["verdict"] != "pass" and found["better"] == 1
