"""Training and evaluating a user's own agent, on a tiny model."""

import asyncio
import threading
import zlib

import pytest
import torch
from openai import AsyncOpenAI
from support import ROOT, byte_tokenizer, policy_of, read_jsonl, write_jsonl

import stemloop as sl
from stemloop.backends.rollouts import open_rollouts
from stemloop.chat.template import ChatFormat
from stemloop.envs.config import EnvConfig
from stemloop.envs.loading import load_env
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.rollout.env_runner import EnvRunner
from stemloop.rollout.model_player import ModelPlayer, TokenLimits
from stemloop.sampler.sampler import local_sampler
from stemloop.train.advantages import turns_to_data

EXAMPLES = ROOT / "examples/agents"


async def said(api, *texts, **options):
    roles = ["user", "assistant"]
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]
    answer = await api.chat.completions.create(model="m", messages=messages, **options)
    return answer.choices[0].message.content


async def busy(task, base_url):
    """Seven calls: a retry, two sub-agents of two turns each, and a summary. Four data."""
    async with AsyncOpenAI(base_url=base_url, api_key="none") as api:

        async def helper(*history):
            return await said(api, *history, await said(api, *history), "Sure?")

        ask = f"You are a busy agent. Task {task.id}."
        await said(api, ask, stop=list("aeiou"))
        plan = await said(api, ask)
        found = await asyncio.gather(helper(ask, plan, "Left."), helper(ask, plan, "Right."))
        return zlib.crc32((await said(api, f"{ask} So far: {found!a}")).encode()) / 2**32


@pytest.fixture
def job(job):
    return {**job, "env": None, "agent": busy, "eval_data": None, "group_size": 2}


def test_the_gradient_is_that_of_one_datum_for_each_call(tiny):
    policy, config = policy_of(tiny()), EnvConfig()
    runner, chat = EnvRunner(load_env(config, None, busy), config), ChatFormat(byte_tokenizer())
    player = ModelPlayer(runner, chat, TokenLimits(500, 6, 500), 0)
    with open_rollouts(player, local_sampler(policy)) as rollouts:
        scored = rollouts.score(rollouts.finish(rollouts.start([sl.Task("0", [])], 2, 0.7, "1")))
    traces = list(zip(scored, (1.0, -0.5), strict=True))
    merged = [d for trace, gain in traces for d in turns_to_data(trace.turns, 0.1, gain)]
    apart = [
        d for trace, gain in traces for t in trace.turns for d in turns_to_data([t], 0.1, gain)
    ]
    assert (len(merged), len(apart)) == (8, 14)

    def gradient(data, policy):
        done = LocalLearner(policy).forward_backward(data, PolicyLoss(AlgoConfig()), 0.7)
        return done, torch.cat([p.grad.flatten() for p in policy.trained_parameters().values()])

    done, ours = gradient(merged, policy)
    _, plain = gradient(apart, policy_of(tiny(), prefix_tree=False))
    assert plain.norm() > 0.1 and (ours - plain).norm() < 1e-4 * plain.norm()
    assert done.computed_tokens < done.flat_tokens
    for datum, seen in zip(merged, done.logprobs, strict=True):
        assert seen == pytest.approx(datum.sampler_logprobs, abs=1e-4)


@pytest.mark.slow
def test_a_run_resumes_as_if_it_had_not_stopped_and_its_traces_can_be_taught(job, tmp_path):
    job["data"] = write_jsonl(tmp_path / "bare.jsonl", [{"n": i} for i in range(4)])
    whole = sl.grpo(**job)
    for row in whole.metrics:
        assert row["computed_tokens"] < row["flat_tokens"] and row["logprob_gap"] < 1e-4
        assert (row["errors"], row["updates"]) == (0, 1)
    sl.grpo(**job | {"out": tmp_path / "parts", "steps": 1})
    parts = sl.grpo(**job | {"out": tmp_path / "parts"})
    first, second = (read_jsonl(max((r.path / "rollouts").glob("*.jsonl"))) for r in (whole, parts))
    assert [row["reward"] for row in first] == [row["reward"] for row in second]
    assert [len(row["meta"]["conversations"]) for row in first] == [3] * 4
    data = write_jsonl(
        tmp_path / "sft.jsonl", [row | {"status": "ok", "passed": True} for row in first]
    )
    assert sl.sft(model=job["model"], data=data, out=tmp_path / "sft", steps=1).metrics[-1]["loss"]
    assert "http" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.slow
def test_async_training_resumes_and_trains_each_task_once(job):
    job |= {"max_staleness": 1, "steps": 4, "save_every": 1}

    def stop(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sl.grpo(**job, on_step=stop)
    run = sl.grpo(**job)
    assert max(row["staleness"] for row in run.metrics) == 1
    assert not any(row["errors"] for row in run.metrics)
    rows = [row for file in (run.path / "rollouts").glob("*.jsonl") for row in read_jsonl(file)]
    assert len({row["task_id"] for row in rows}) == 8 and len(rows) == 16


@pytest.mark.slow
def test_a_toy_reward_rises(job):
    shared = AsyncOpenAI(base_url="http://127.0.0.1:1/v1", api_key="none")

    async def in_ascii(task, base_url):
        text = await said(shared.with_options(base_url=base_url), "Speak.")
        return float(text.isascii())

    options = {"steps": 20, "prompts_per_step": 1, "group_size": 16, "max_new_tokens": 2}
    rewards = [row["reward"] for row in sl.grpo(**job | options | {"agent": in_ascii}).metrics]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.2


@pytest.mark.parametrize("example", ["plain_openai", "agents_sdk"])
def test_the_examples_train_from_a_config_with_a_reward_added(job, tmp_path, example):
    del job["agent"]
    (file := tmp_path / "c.yaml").write_text(f"agent: {EXAMPLES / example}.py:agent")
    job |= {"data": EXAMPLES / "tasks.jsonl", "steps": 1, "prompts_per_step": 1}
    (row,) = sl.grpo(config=file, **job, rewards={f"{ROOT}/tests/support.py:noise": 1}).metrics
    assert list(row["rewards"]) == ["agent", "noise"]
    assert (row["errors"], row["updates"]) == (0, 1) and row["logprob_gap"] < 1e-4


def test_evaluation_plays_the_agent_and_notices_another(job):
    options = {key: job[key] for key in ("model", "data", "out", "max_new_tokens")} | {"limit": 2}
    summary = sl.evaluate(agent=busy, **options)
    assert (summary["n"], summary["errors"]) == (2, 0) and 0 < summary["reward"] < 1

    async def other(task, base_url):
        return 2 + await busy(task, base_url)

    assert sl.evaluate(agent=other, **options)["reward"] == pytest.approx(2 + summary["reward"])


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        (sl.audit, {}, "only grpo"),
        (lambda **options: sl.score("traces.jsonl", **options), {}, "only grpo"),
        (sl.evaluate, {"model": "http://127.0.0.1:1/v1"}, "only grpo"),
        (sl.grpo, {"model": "m", "agent": lambda task: 1}, r"takes \(task, base_url\)"),
        (sl.grpo, {"model": "m", "agent": "python: busy"}, "pass it again"),
        (sl.grpo, {"model": "m", "env": "retail"}, "only tasks and rewards"),
    ],
)
def test_what_cannot_play_an_agent_says_so(job, command, options, words):
    with pytest.raises(sl.InputError, match=words):
        command(**{"agent": busy, "data": job["data"], "out": job["out"], **options})
    assert not job["out"].exists()
