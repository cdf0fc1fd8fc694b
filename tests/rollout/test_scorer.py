import asyncio
import math
import re
import threading
import time

import pytest
from math_verify import parse, verify
from support import write_jsonl

import stemloop as sl
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import make_trace
from stemloop.envs.loading import load_env, read_tasks
from stemloop.rollout.scorer import Scorer


def pairs(*replies, tasks=None):
    chat = [{"role": "user", "content": "?"}]
    tasks = tasks or [sl.Task(str(i), chat, info={"answer": "4"}) for i in range(len(replies))]
    return [
        (task, make_trace(task, {"role": "assistant", "content": reply}))
        for task, reply in zip(tasks, replies, strict=True)
    ]


def score(rewards, *replies, tasks=None, **options):
    env = rewards if isinstance(rewards, sl.Env) else sl.Env(rewards=rewards)
    with Scorer(env, EnvConfig(**options)) as scorer:
        return scorer.score(pairs(*replies, tasks=tasks))


def correct(task, trace):
    return trace.reply == task.info["answer"]


def test_rewards_are_weighted_and_logged_by_name():
    def style(task, trace):
        return {"short": 0.25, "polite": 0.75}

    def length(task, trace):
        return {"reward": 1, "characters": len(trace.reply)}

    env = sl.Env(rewards=[correct, style, length], weights={"correct": 2, "length": 0})
    right, wrong = score(env, "4", "five")
    assert (right.reward, right.passed, wrong.reward, wrong.passed) == (3, True, 1, False)
    parts = {"short": 0.25, "polite": 0.75, "characters": 4}
    assert wrong.scores == {"correct": 0, "style": 1, "length": 1, **parts}
    assert score(sl.Env(rewards=[correct], threshold=0), "5")[0].passed


MASKED = [None, {"a": None}, sl.RetryableError("busy"), ConnectionRefusedError()]
FAILED = [math.nan, math.inf, "1", {}, {"a": math.nan}, KeyError(1), SystemExit(1)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("bad", "outcome"),
    [*((bad, (None, "error")) for bad in MASKED), *((bad, (0, "failed")) for bad in FAILED)],
    ids=repr,
)
def test_a_reward_that_gives_no_score_masks_or_fails_its_trace(bad, outcome, workers):
    def flaky(task, trace):
        if trace.reply != "4" and isinstance(bad, BaseException):
            raise bad
        return 1 if trace.reply == "4" else bad

    rewards = {"always": lambda task, trace: 1, "flaky": flaky}
    good, other = score(rewards, "4", "5", reward_workers=workers)
    assert (good.reward, good.status) == (2, "ok")
    assert (other.reward, other.status, other.passed) == (*outcome, False)
    assert other.scores["flaky"] is None and "flaky" in other.meta["error"]


@pytest.mark.parametrize("count", [1, 100])
def test_a_reward_that_always_fails_stops_with_its_traceback(count):
    def broken(task, trace):
        return task.info["anwser"]

    with pytest.raises(sl.StemloopError, match=r"(?s)'broken'.*Traceback.*test_scorer.py.*anwser"):
        score([correct, broken], *["4"] * count)


def test_a_reward_that_stops_working_stops_the_run():
    scorer = Scorer(sl.Env(rewards={"parsed": lambda task, trace: float(trace.reply)}))
    scorer.score(pairs("1"))
    scorer.score(pairs(*"abcd"))
    with pytest.raises(sl.StemloopError, match="keeps failing"):
        scorer.score(pairs(*"abcd"))


def test_rewards_that_never_apply_together_stop_the_run():
    rewards = {kind: lambda t, trace, kind=kind: trace.reply == kind or None for kind in "ab"}
    with pytest.raises(sl.StemloopError, match=r"return 0.0 rather than None"):
        score(rewards, *"ab" * 4)


@pytest.mark.parametrize("workers", [0, 2])
def test_endless_graders_time_out_and_free_their_workers(workers):
    threads = []

    def endless(task, trace):
        threads.append(threading.current_thread())
        while trace.reply == "spin":
            try:  # noqa: SIM105
                time.sleep(0.001)
            except Exception:
                pass
        return 1

    traces = score(
        [endless], "spin", "spin", "spin", "ok", reward_timeout=0.3, reward_workers=workers
    )
    assert [(t.status, t.reward) for t in traces] == [("failed", 0)] * 3 + [("ok", 1)]
    assert "TimeoutError" in traces[0].meta["error"]
    for thread in set(threads) - {threading.current_thread()}:
        thread.join(10)
        assert not thread.is_alive()


def test_a_runaway_regular_expression_times_out_even_after_the_grader_used_the_alarm():
    def greedy(task, trace):
        parse("1")
        return bool(re.fullmatch("(a+)+", trace.reply))

    traces = score([greedy], "a", "a" * 60 + "b", reward_timeout=0.5)
    assert [trace.status for trace in traces] == ["ok", "failed"]


def test_async_rewards_run_together_and_time_out():
    arrived = []

    async def meet(task, trace):
        arrived.append(task.id)
        while len(arrived) < 3 or trace.reply == "hang":
            await asyncio.sleep(0.001)
        return 1

    assert [t.reward for t in score([meet], "a", "hang", "b", reward_timeout=0.5)] == [1, 0, 1]


def test_trls_form_works_unchanged_with_graders_that_need_signals():
    def accuracy(completions, answer, **kwargs):
        assert kwargs["prompts"][0] == [{"role": "user", "content": "?"}]
        assert kwargs["trainer_state"].global_step == 0
        return [
            verify(parse(a), parse(c[0]["content"]))
            for c, a in zip(completions, answer, strict=True)
        ]

    async def length(prompts, completions):
        return [len(c[0]["content"]) for c in completions]

    assert [t.reward for t in score([accuracy, length], "4", "55")] == [2, 2]


def test_trls_form_gets_text_for_a_text_prompt(tmp_path):
    tasks = read_tasks(sl.Env(), write_jsonl(tmp_path / "t.jsonl", [{"prompt": "2+2="}]))

    def joined(prompts, completions, **_):
        return [p + c == "2+2=4" for p, c in zip(prompts, completions, strict=True)]

    assert score([joined], "4", tasks=tasks)[0].reward == 1


def test_trls_form_must_return_one_value_per_reply():
    with pytest.raises(sl.StemloopError, match="2 values for 1 replies"):
        score({"twice": lambda completions: [1, 1]}, "4")


USER_FILE = """
import stemloop as sl
def exact(task, trace): return float(trace.reply == "4")
def batch(completions, **_): return [0.5] * len(completions)
def make(weight=1): return sl.Env(rewards=[exact], weights={"exact": weight})
def wrong(reply): return 1
env = make(3)
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(USER_FILE)
    (tmp_path / "bad.py").write_text("\n1 / 0\n")


@pytest.mark.parametrize(
    ("options", "reward"),
    [
        ({"env": "mine.py:exact"}, 1),
        ({"env": "mine.py:batch"}, 0.5),
        ({"env": "mine.py:env"}, 3),
        ({"env": "mine.py:make", "env_args": {"weight": 2}}, 2),
        ({"env": "mine.py:env", "rewards": {"exact": 1, "mine.py:batch": 10}}, 6),
        ({"rewards": {"mine.py:exact": 2}}, 2),
    ],
)
def test_a_users_file(mine, options, reward):
    assert score(load_env(EnvConfig(**options)), "4")[0].reward == reward


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "mqc"}, "did you mean 'mcq'"),
        ({"env": "mcq", "rewards": {"acuracy": 1}}, "did you mean 'accuracy'"),
        ({"env": "mcq", "rewards": {"think_formt": 1}}, "did you mean 'think_format'"),
        ({"env": "mcq", "env_args": {"answerbase": 1}}, "did you mean 'answer_base'"),
        ({"env": "mine.py:exat"}, "did you mean 'exact'"),
        ({"env": "mine.py"}, "file.py:name"),
        ({"env": "gone.py:f"}, "gone.py: no such file"),
        ({"env": "bad.py:f"}, "bad.py, line 2: ZeroDivisionError"),
        ({"env": "mine.py:wrong"}, r"take \(task, trace\)"),
        ({"rewards": {"mine.py:wrong": 1}}, r"take \(task, trace\)"),
        ({}, "pass --env"),
    ],
)
def test_a_bad_environment_is_explained(mine, options, message):
    with pytest.raises(sl.InputError, match=message):
        load_env(EnvConfig(**options))
