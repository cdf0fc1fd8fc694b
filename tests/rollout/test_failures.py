"""A failure is never a gain: in a mean, in a group's advantages, or in the choice of `best`."""

import asyncio
import json
import socket
import sqlite3
import threading
import urllib.request
from dataclasses import replace

import httpx2
import openai
import pytest
import requests

import stemloop as sl
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import make_trace
from stemloop.envs.failures import apply_failure_reward, is_masked
from stemloop.learner.config import AlgoConfig
from stemloop.records import Turn
from stemloop.rollout.metrics import summarise
from stemloop.rollout.scorer import Scorer
from stemloop.rollout.script_player import score_scripts
from stemloop.train.advantages import is_zero_variance, trace_advantages

TASK = sl.Task("t", [{"role": "user", "content": "?"}])


def number(task, trace):
    return float(trace.reply)


def pairs(*replies):
    turn = Turn([1], [2], [-1.0], "stop", 0)
    traces = (make_trace(TASK, {"role": "assistant", "content": reply}) for reply in replies)
    return [(TASK, replace(trace, turns=[turn], group_id="g")) for trace in traces]


def score(*replies, rewards=(number,), **options):
    with Scorer(sl.Env(rewards=rewards, **options)) as scorer:
        return scorer.score(pairs(*replies))


@pytest.mark.parametrize(
    ("replies", "reward"),
    [(["1", "1"], 0), (["0", "0"], 0), (["0", "1"], 0), (["-3", "-1"], -6), (["-.01", "1"], -0.02)],
)
@pytest.mark.parametrize("preset", ["default", "dapo", "rloo"])
def test_a_crash_ranks_below_every_graded_reply_and_raises_no_mean(replies, reward, preset):
    *graded, failed = traces = score(*replies, "garbage")
    assert (failed.status, failed.reward, failed.passed) == ("failed", reward, False)
    *others, own = trace_advantages(traces, AlgoConfig(preset=preset), limit=1)
    assert own < min(0, *others) and not is_zero_variance(traces)
    summary, without = summarise(traces), summarise(graded)
    assert summary["reward"] <= without["reward"] and summary["failed"] == 1 / 3
    assert summary["rewards"]["number"] <= without["rewards"]["number"]


def test_half_garbage_is_half_the_reward():
    summary = summarise(score("1", "one"))
    assert (summary["reward"], summary["rewards"], summary["errors"]) == (0.5, {"number": 0.5}, 0)


def test_a_crash_is_below_a_zero_that_passes_and_escapes_no_penalty():
    assert score("0", "x", threshold=0)[1].reward == -1
    rewards = {"number": number, "penalty": lambda task, trace: -5 * (trace.reply == "x")}
    assert score("1", "x", rewards=rewards)[1].reward == -5


@pytest.mark.parametrize("replies", [["x", "-4", "-1"], ["-4", "-1", "x"]])
def test_the_order_of_batches_does_not_change_a_crashs_reward(replies):
    with Scorer(sl.Env(rewards=[number])) as scorer:
        traces = [scorer.score(pairs(reply))[0] for reply in replies]
    assert apply_failure_reward(traces)[replies.index("x")].reward == -8
    assert summarise(traces)["reward"] == -13 / 3


def test_one_bad_reply_does_not_fail_its_group():
    def trl_form(completions, **_):
        return [float(messages[0]["content"]) for messages in completions]

    def share(task, traces):
        return [float(t.reply) / sum(float(t.reply) for t in traces) for t in traces]

    traces = score("1", "x", "3", rewards=[trl_form, share])
    assert [(t.status, t.reward) for t in traces] == [("ok", 1.25), ("failed", 0), ("ok", 3.75)]


@pytest.mark.parametrize(
    "call",
    [
        lambda url: requests.get(url, timeout=30),
        lambda url: httpx2.get(url, trust_env=False),
        urllib.request.urlopen,
        lambda url: openai.OpenAI(base_url=url, api_key="x", max_retries=0).models.list(),
    ],
)
def test_a_service_that_is_down_masks(call, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        traces = score("1", "", rewards=[lambda task, trace: bool(trace.reply or call(url))])
    assert (traces[1].status, traces[1].reward) == ("error", None)


def test_what_a_reply_can_do_to_a_service_is_not_masked():
    request = httpx2.Request("GET", "http://127.0.0.1")

    def answered(status):
        return httpx2.HTTPStatusError("", request=request, response=httpx2.Response(status))

    assert all(is_masked(answered(status)) for status in (429, 503))
    slow = [httpx2.ReadTimeout(""), openai.APITimeoutError(request), TimeoutError()]
    mixed = ExceptionGroup("", [ConnectionError(), ValueError()])
    assert not any(map(is_masked, [answered(400), answered(500), BrokenPipeError(), mixed, *slow]))


class Game:
    def reset(self, task):
        assert task.id != "no start"

    def step(self, trace):
        if trace.reply == "busy":
            raise sl.RetryableError("the sandbox is full")
        self.value = json.loads(trace.reply)

    def score(self, trace):
        return self.value and 1 / self.value


def test_an_episode_fails_only_by_what_the_model_said():
    plays = [(TASK, lambda _, say=say: say) for say in ("1", "x", "busy", '"a"', "null")]
    with Scorer(sl.Env(episode=Game)) as scorer:
        traces = score_scripts(scorer, [*plays, (replace(TASK, id="no start"), plays[0][1])])
    assert [(t.status, t.meta.get("stopped"), t.reward) for t in traces] == [
        ("ok", None, 1),
        ("failed", "failed", 0),
        ("error", "error", None),
        ("failed", None, 0),  # `score` is a reward, so grading again gives it another try
        ("error", None, None),
        ("error", "error", None),
    ]


@pytest.mark.parametrize("where", ["reward", "tool"])
def test_async_code_that_blocks_the_loop_fails_alone(where, monkeypatch):
    monkeypatch.setattr("stemloop.utils.timeouts.BLOCKED_SECONDS", 0.2)
    waiting, never = threading.Event(), threading.Event()

    async def block():
        while not waiting.is_set():
            await asyncio.sleep(0)
        never.wait(60)

    async def work(bad: bool):
        """Work."""
        if not bad:
            waiting.set()
        await asyncio.gather(block() if bad else asyncio.sleep(0.1))

    async def reward(task, trace):
        await work(trace.reply == "bad")

    config = EnvConfig(reward_timeout=1, tool_timeout=1)
    scorer = Scorer(sl.Env(tools=[work], rewards=[reward]), config)
    calls = [{"name": "work", "arguments": {"bad": bad}} for bad in (True, False)]
    if where == "reward":
        traces = scorer.score(pairs("bad", "good"))
    else:
        traces = score_scripts(
            scorer, [(scorer.env.with_tools(TASK), lambda _, c=c: c) for c in calls]
        )
    never.set()
    scorer.close()
    assert [trace.status for trace in traces] == ["failed", "error"]
    assert "other async code" in traces[1].meta["error"]


def test_another_programs_lock_on_a_database_is_not_the_models_fault(tmp_path):
    first, second = (sqlite3.connect(tmp_path / "db", timeout=0) for _ in range(2))
    first.execute("begin exclusive")
    for statement, masked in {"create table t (x)": True, "no such statement": False}.items():
        with pytest.raises(sqlite3.OperationalError) as raised:
            second.execute(statement)
        assert is_masked(raised.value) == masked
