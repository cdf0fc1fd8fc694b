from statistics import fmean

import pytest
from support import ROOT, noise, read_jsonl, write_jsonl

import stemloop as sl
from stemloop.records import Trace
from stemloop.rollout.metrics import group_shares, same_answer
from stemloop.runs.health import RULES, check_health
from stemloop.sampler.sampler import PlainSampler


@pytest.fixture
def findings(job, caplog):
    """Trains with a fault. Gives the findings, once it has seen that the terminal had the same."""

    def train(**fault):
        base = {"steps": 3, "prompts_per_step": 6, "max_new_tokens": 1, "save_every": 0}
        run = sl.grpo(**job | base | fault)
        found = check_health(run.metrics, run.config)
        for title, _, _ in RULES.values():
            assert caplog.text.count(title) == sum(f.title == title for f in found)
        assert all(f"(step {f.step}): {f.evidence}" in caplog.text for f in found)
        # A random model seldom ends a reply.
        return {f.code: f for f in found if f.code != "truncation" or not fault}

    return train


def height(task, trace):
    """Easy to learn, and greatest for one reply."""
    return 1 - abs(trace.turns[0].tokens[0] - 70) / 200


def test_truncation(findings):
    found = findings()["truncation"]
    assert found.step == 3 and "in steps 1 to 3" in found.evidence


def test_a_student_that_grows_sure_has_not_collapsed_if_nothing_can_pass():
    flat = {"phase": "train", "reward": 0, "pass_rate": 0, "flat_groups": 1}
    rows = [flat | {"step": i, "entropy": 1 if i < 4 else 0.01} for i in range(1, 9)]
    assert check_health(rows, {"teacher": "t"}) == []
    assert [f.code for f in check_health(rows, {"teacher": "t", "env": "mcq"})] == [
        "entropy_collapse"
    ]


def test_a_run_without_a_fault_is_quiet(findings):
    assert not findings(env=lambda task, trace: float(noise(task, trace) > 0.5), steps=10)


def test_a_reward_that_pays_one_reply_collapses_answers_and_entropy(findings):
    found = findings(
        env=lambda task, trace: height(task, trace) / 2,
        steps=24,
        lr=0.01,
        group_size=8,
        lora={"rank": 0},
    )
    assert {"collapse", "entropy_collapse"} <= found.keys()


def test_train_reward_up_while_eval_falls(findings, tmp_path):
    def two_faced(task, trace):
        return 1 - height(task, trace) if task.info.get("held") else height(task, trace)

    held = write_jsonl(
        tmp_path / "held.jsonl", [{"prompt": f"{i} say", "held": 1} for i in range(40)]
    )
    found = findings(env=two_faced, eval_data=held, steps=8, group_size=8, lora={"rank": 0})
    assert found["eval_falling"].step == 8


def style(task, trace):
    return float(trace.turns[0].tokens[0] < 60)


def correct(task, trace):
    return float(trace.reply == "42")


def test_one_part_rises_alone(findings):
    env = sl.Env(rewards=[style, correct])
    found = findings(env=env, steps=14, group_size=8, lora={"rank": 0})
    assert found["lone_reward"].evidence.startswith("style rose")


@pytest.mark.parametrize("case", ["both rise", "it is the one that passes"])
def test_a_part_that_rises_for_good_reason_is_no_fault(findings, case):
    def half(task, trace):
        return style(task, trace) / 2

    env = (
        sl.Env(rewards=[style, half])
        if case == "both rise"
        else sl.Env(rewards=[style, correct], threshold=0.5)
    )
    found = findings(env=env, steps=14, group_size=8, lora={"rank": 0})
    assert "lone_reward" not in found


@pytest.mark.parametrize(("reward", "code"), [(1.0, "too_easy"), (0.0, "too_hard")])
def test_tasks_that_teach_nothing(findings, reward, code):
    assert findings(env=lambda task, trace: reward).keys() == {code}


def test_a_sampler_that_keeps_its_first_weights(findings, monkeypatch):
    load, first = PlainSampler.load, []

    def stuck(self, weights):
        if not first:
            first.append(load(self, weights))

    monkeypatch.setattr(PlainSampler, "load", stuck)
    assert findings(lr=0.05, steps=4).keys() == {"drift"}


@pytest.mark.parametrize(
    ("error", "code"), [(ConnectionError, "grader_errors"), (ValueError, "failed_episodes")]
)
def test_a_grader_that_often_fails(findings, error, code):
    def flaky(task, trace):
        if noise(task, trace) < 0.2:
            raise error("no score")
        return noise(task, trace)

    assert findings(env=flaky).keys() == {code}


@pytest.mark.parametrize("name", ["demo", "demo-1", "demo-2", "demo-async"])
def test_recorded_demo_runs_are_quiet(name):
    """Three seeds of the real demo and one at staleness 2, with and without the newer figures."""
    rows = [r for r in read_jsonl(ROOT / "tests/data/demo_metrics.jsonl") if r["run"] == name]
    older = [{k: r[k] for k in r.keys() - {"same_answer", "reward_interval"}} for r in rows]
    assert len(rows) == 14
    assert check_health(rows, {"prompts_per_step": 9}) == check_health(older, {}) == []


def test_the_new_figures_agree_with_the_rollouts(job):
    run = sl.grpo(
        **job | {"env": lambda task, trace: float(noise(task, trace) > 0.3), "prompts_per_step": 8}
    )
    for row in run.metrics:
        traces = read_jsonl(run.path / f"rollouts/{row['phase']}-{row['step']:06}.jsonl")
        low, high = row["reward_interval"]
        assert low <= row["reward"] <= high and low < high
        assert row["reply_tokens"] == fmean(len(t["turns"][0]["tokens"]) for t in traces)
        if row["phase"] == "train":
            rights = [sum(t["passed"] for t in traces[i : i + 4]) for i in range(0, 32, 4)]
            assert (row["all_right"], row["all_wrong"]) == (
                rights.count(4) / 8,
                rights.count(0) / 8,
            )
            assert row["all_right"] + row["mixed"] + row["all_wrong"] == 1


def test_masked_episodes_are_not_wrong_ones():
    right, masked = Trace([], reward=1.0, passed=True), Trace([])
    assert group_shares([[right, masked], [masked, masked]])["all_right"] == 1
    assert group_shares([[masked]])["mixed"] is None


def test_one_answer_is_seen_behind_varied_reasoning_and_arguments():
    def said(i, text="", tool=None, passed=False):
        calls = [{"function": {"name": tool, "arguments": {"order": i}}}] if tool else []
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        return Trace([message], [{}, {}], task_id=str(i), passed=passed)

    assert same_answer([said(i, f"Because {i}.\nAnswer: B") for i in range(4)]) == 1
    assert same_answer([said(i, f"<think>{i}</think> yes") for i in range(4)]) == 1
    assert same_answer([said(i, f"Hm.\nAnswer: {i}") for i in range(4)]) == 0.25
    assert same_answer([said(i, tool="track", passed=i == 0) for i in range(4)]) == 1
    assert same_answer([said(i, tool="track", passed=True) for i in range(4)]) == 0.25
    assert same_answer([said(0, "yes")] * 4) is None
