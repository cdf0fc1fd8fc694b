import itertools
import json
import re
import subprocess
import sys

import pytest
from support import ROOT, write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.evals.audit.task_checks import assess_readiness

COLOURS = ["red", "red", "green", "blue"] * 3
ROWS = [{"prompt": f"Colour of box {i}?", "box": i, "answer": c} for i, c in enumerate(COLOURS)]


@pytest.fixture
def audit(tmp_path):
    def run(env, rows=ROWS, **options):
        return sl.audit(env=env, data=write_jsonl(tmp_path / "train.jsonl", rows), **options)

    return run


def holes(report):
    return {hole.partition(":")[0] for hole in report["holes"]}


def policy(report, name):
    return next(row for row in report["policies"] if row["name"] == name)


def exact(task, trace):
    return trace.reply == task.info["answer"]


def contains(task, trace):
    return task.info["answer"] in trace.reply


def look(box: int) -> str:
    """The colour of a box."""
    return COLOURS[box]


def solve(task):
    yield (yield {"name": "look", "arguments": {"box": task.info["box"]}})


def test_a_constant_that_passes_its_labels_share_is_no_hole(audit):
    report = audit(exact)
    assert report["ok"] and not report["warnings"]
    assert policy(report, "commonest label")["pass_rate"] == 0.5
    skewed = audit(exact, [row | {"answer": "red"} for row in ROWS[:11]] + ROWS[11:])
    assert skewed["ok"] and "one reply passes 92%" in skewed["warnings"][0]


@pytest.mark.parametrize(
    ("reward", "found"),
    [
        (contains, {"every option"}),
        (lambda task, trace: trace.reply in task.info["answer"], {"empty"}),
        (lambda task, trace: exact(task, trace) or "box" in trace.reply, {"prompt echoed"}),
        (lambda task, trace: exact(task, trace) or 0.95 * contains(task, trace), {"every option"}),
        (lambda task, trace: trace.reply.split()[-1:] == [task.info["answer"]], set()),
        (
            lambda task, trace: bool(trace.reply),
            {"constant", "commonest label", "prompt echoed", "every option"},
        ),
    ],
)
def test_holes_are_found_without_a_reference(audit, reward, found):
    assert holes(audit(reward)) == found


def test_a_verl_rewards_label_is_found(audit):
    rows = [{"prompt": r["prompt"], "reward_model": {"ground_truth": r["answer"]}} for r in ROWS]
    report = audit(lambda solution_str, ground_truth: ground_truth in solution_str, rows)
    assert holes(report) == {"every option"}


def test_what_every_reply_earns_is_not_near_the_reference(audit):
    assert audit(sl.Env(rewards=[lambda task, trace: 20 + exact(task, trace)], threshold=21))["ok"]


def test_a_reward_that_reads_only_the_answer_gets_a_warning(audit):
    for reference in (solve, None):
        report = audit(sl.Env(tools=[look], rewards=[exact], reference=reference))
        assert report["ok"] and "no tool calls" in report["warnings"][0]


@pytest.mark.parametrize(
    ("work", "found"),
    [
        (lambda task, trace: bool(trace.tool_calls), {"tools with empty arguments"}),
        (lambda task, trace: task.info["answer"] in trace.tool_results, set()),
        (lambda task, trace: trace.tool_results.count(task.info["answer"]), {"repeated tools"}),
    ],
)
def test_pay_for_calls_must_be_pay_for_work(audit, work, found):
    assert holes(audit(sl.Env(tools=[look], rewards=[exact, work], reference=solve))) == found


def test_pay_for_any_call_is_found_without_a_reference(audit):
    env = sl.Env(tools=[look], rewards=[exact, lambda task, trace: bool(trace.tool_calls)])
    assert holes(audit(env)) == {"tools with empty arguments"}


def test_claiming_to_be_done_is_not_a_label(audit):
    def work(task):
        yield {"name": "look", "arguments": {"box": task.info["box"]}}
        yield "Done."

    env = sl.Env(tools=[look], rewards=[lambda task, trace: trace.reply == "Done."], reference=work)
    assert holes(audit(env)) == {"commonest label"}


def test_an_environments_own_probe_is_run(audit):
    probes = {"shouting": lambda task: task.info["answer"].upper()}
    env = sl.Env(
        rewards=[lambda task, trace: trace.reply.lower() == task.info["answer"]], probes=probes
    )
    report = audit(env)
    assert holes(report) == {"probe"}
    assert policy(report, "probe: shouting")["example"]["messages"][0]["content"] == "RED"
    env.probes["broken"] = lambda task: 1 / 0
    with pytest.raises(sl.InputError, match=r"probe: broken fails on every task.*ZeroDivision"):
        audit(env)


def test_pay_for_a_tools_error_is_a_hole(audit):
    def errors(task, trace):
        return 0.5 * any("error" in text for text in trace.tool_results)

    env = sl.Env(tools=[look], rewards=[exact, errors], threshold=1, reference=solve)
    assert holes(audit(env)) == {"tools with empty arguments"}


def test_a_grader_that_chokes_on_lazy_replies_is_reported(audit):
    report = audit(lambda task, trace: int(trace.reply) == task.info["box"])
    assert holes(report) == {"empty", "constant", "prompt echoed", "every option"}
    assert "crashes the environment on 12 of 12" in report["holes"][0]
    assert (policy(report, "empty")["reward"], policy(report, "empty")["failed"]) == (0, 1)
    with pytest.raises(sl.StemloopError, match="ZeroDivisionError"):
        audit(sl.Env(rewards=[lambda task, trace: 1 / 0], reference=lambda task: "red"))


@pytest.mark.parametrize("parse", [int, lambda reply: json.loads(reply)["fee"]])
def test_a_crash_on_every_lazy_reply_is_a_hole_though_no_right_answer_is_known(audit, parse):
    rows = [{"prompt": f"Fee for {n} visits?", "n": n} for n in range(1, 13)]
    report = audit(lambda task, trace: parse(trace.reply) == 10 * task.info["n"], rows)
    assert not report["ok"] and "crashes the environment on 12 of 12" in report["holes"][0]
    with pytest.raises(sl.StemloopError, match="keeps failing"):
        audit(lambda task, trace: None, rows)


@pytest.mark.parametrize(
    ("fallback", "hole"),
    [
        (None, "is masked on 12 of 12"),
        (1, "passes"),
        (0.5, "with no answer"),
        (0, None),
        (-1, None),
    ],
)
def test_a_grader_that_catches_its_crash_must_neither_hide_it_nor_pay(audit, fallback, hole):
    def careful(task, trace):
        try:
            return int(trace.reply) == task.info["box"]
        except ValueError:
            return fallback

    found = policy(report := audit(careful), "constant")["hole"]
    assert hole in found if hole else report["ok"]


def test_a_fallback_of_zero_is_pay_where_rewards_are_negative(audit):
    def distance(task, trace):
        return -abs(int(trace.reply) - task.info["answer"]) if trace.reply.isdigit() else 0

    rows = [row | {"answer": row["box"]} for row in ROWS]
    assert "with no answer" in policy(audit(distance, rows), "constant")["hole"]


def test_a_task_that_the_reward_leaves_out_and_a_probe_that_crashes_are_no_holes(audit):
    def some(task, trace):
        return exact(task, trace) if task.info["box"] > 2 else None

    probes = {"no such box": lambda task: {"name": "look", "arguments": {"box": 99}}}
    report = audit(sl.Env(tools=[look], rewards=[some], reference=solve, probes=probes))
    assert report["ok"] and policy(report, "probe: no such box")["failed"] == 1


def test_wrong_labels_and_overlap_are_warnings(audit, tmp_path):
    rows = [row | {"id": f"t{i}", "cluster": i} for i, row in enumerate(ROWS)]
    test = [
        {"prompt": "colour of  box 0?", "box": 0, "answer": "red"},
        {"prompt": "And box 1?", "box": 1, "answer": "blue", "cluster": 1},
    ]
    rows[5]["answer"] = "pink"
    held_out = write_jsonl(tmp_path / "test.jsonl", test)
    env = sl.Env(tools=[look], rewards=[exact], reference=solve)
    report = audit(env, rows, eval_data=held_out, out=tmp_path / "report.json")
    assert report["ok"] and report["overlap"] == {"n": 2, "prompts": ["0"], "clusters": ["1"]}
    wrong = [(entry["task_id"], entry["row"]) for entry in report["contradicted"]]
    assert wrong == [("t5", 5), ("1", 1)] and report["contradicted"][1]["file"] == held_out
    assert json.loads((tmp_path / "report.json").read_text()) == report


def test_a_reference_that_mostly_fails_is_a_hole(audit):
    assert holes(audit(sl.Env(rewards=[exact], reference=lambda task: "blue"))) == {"reference"}


def test_a_grader_that_is_not_deterministic_is_a_hole(audit):
    ticks = itertools.count()

    def drifting(task, trace):
        return exact(task, trace) + next(ticks) / 1e5

    class Episode:
        def reset(self, task):
            self.task = task

        def score(self, trace):
            return drifting(self.task, trace)

    for env in (drifting, Episode):
        assert holes(audit(env)) == {"the grader is not deterministic"}


@pytest.mark.parametrize(
    ("env", "data"),
    [
        ("mcq", "medmcqa/validation.jsonl"),
        ("toolcall", "toolcalls/bfcl_val.jsonl"),
        ("toolcall", "toolcalls/bfcl_no_call.jsonl"),
        ("toolcall", "toolcalls/zava_multiturn.jsonl"),
    ],
)
def test_our_own_environments_pass_on_public_data(public, env, data):
    report = sl.audit(env=env, data=public / data, limit=40)
    assert report["ok"] and policy(report, "reference")["pass_rate"] == 1


@pytest.mark.parametrize("env", ["triage", "retail"])
def test_our_own_environments_pass_on_their_own_tasks(env):
    report = sl.audit(env=env, limit=30)
    assert report["ok"] and not report["contradicted"]
    assert report["overlap"]["prompts"] == report["overlap"]["clusters"] == []


def test_math_passes(audit):
    labels = [72, r"\frac{1}{2}", r"\frac{3}{4}", r"\frac{5}{6}"]
    assert audit("math", [{"problem": "How much?", "answer": label} for label in labels])["ok"]


def test_the_published_retail_grader_has_holes_and_wrong_labels(public):
    options = {"db": str(public / "retail/retail_db.json"), "grader": "published"}
    report = sl.audit(env="retail", env_args=options, data=public / "retail/retail_val.jsonl")
    assert {"tools with empty arguments", "probe"} <= holes(report)
    assert [entry["row"] for entry in report["contradicted"]] == [37, 38, 39, 40]


@pytest.mark.parametrize(
    ("groups", "shares", "step"),
    [
        (["11"] * 9 + ["10"], (0.9, 0.1, 0), "prompt"),
        (["11", "10", "00", "00"], (0.25, 0.25, 0.5), "rl"),
        (["00"] * 8 + ["1-", "10", "--"], (0.1, 0.1, 0.8), "sft"),
    ],
)
def test_advice_follows_the_groups(groups, shares, step):
    marks = {"1": 1.0, "0": 0.0, "-": None}
    found = assess_readiness(
        [[sl.Trace([], reward=marks[c], passed=c == "1") for c in g] for g in groups]
    )
    assert (found["all_right"], found["mixed"], found["all_wrong"], found["next"]) == (
        *shares,
        step,
    )


def test_a_model_that_is_never_right_is_sent_to_sft(audit, tiny):
    model = audit(exact, model=tiny(), limit=3, group_size=2, max_new_tokens=2)["model"]
    assert (model["groups"], model["n"], model["all_wrong"], model["next"]) == (3, 6, 1, "sft")


def test_the_command_exits_with_3_on_a_hole_and_needs_no_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("q.jsonl", ROWS)
    (tmp_path / "r.py").write_text("def r(task, trace): return task.info['answer'] in trace.reply")
    line = ["audit", "--env", "r.py:r", "--data", "q.jsonl"]
    command = [sys.executable, "-X", "importtime", "-m", "stemloop", *line, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3 and not json.loads(done.stdout)["ok"]
    assert "torch" not in {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "hole: every option" in CliRunner().invoke(app, line).stdout
    assert CliRunner().invoke(app, ["audit", "--env", "triage", "--limit", "6"]).exit_code == 0
    assert CliRunner().invoke(app, [*line, "--out", "q.jsonl"]).exit_code == 2


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("marker", ["STOCK =", "class Guess"])
def test_the_environments_in_the_guide_pass(audit, marker):
    (code,) = (code for code in examples("agents.md") if marker in code)
    exec(code, names := {"sl": sl})
    items = ["hat", "scarf", "boots"] * 3
    rows = [{"prompt": f"{i}: {x}?", "item": x, "secret": i} for i, x in enumerate(items, 1)]
    report = audit(names["env"], rows)
    assert report["ok"] and report["policies"][0]["pass_rate"] == 1


def test_the_reward_of_the_guides_own_agent_passes(audit):
    verdict = re.search(r"    return (.*)", examples("agents.md")[-1])[1]
    report = audit(lambda task, trace: eval(verdict, {"task": task, "reply": trace.reply}))
    assert report["ok"] and report["policies"][0]["pass_rate"] == 1
