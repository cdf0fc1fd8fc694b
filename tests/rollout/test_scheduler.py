"""What the sampler gets, and from which thread, however the episodes are timed."""

import asyncio
import gc
import signal
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import closing

import pytest

import stemloop as sl
from stemloop.envs.config import EnvConfig
from stemloop.records import SamplingParams, Turn
from stemloop.rollout.scheduler import Scheduler
from stemloop.rollout.scorer import Scorer
from stemloop.rollout.script_player import score_scripts

PARAMS = SamplingParams(1, 1.0, frozenset())
TASK = sl.Task("t", [{"role": "user", "content": "?"}])


class Batches:
    """A sampler that answers all its requests at each step, and records their seeds."""

    def __init__(self):
        self.waiting, self.batches, self.threads = [], [], set()

    def submit(self, prompt, seed, params):
        self.threads.add(threading.current_thread())
        self.waiting.append((seed, Future()))
        return self.waiting[-1][1]

    def step(self):
        self.threads.add(threading.current_thread())
        waiting, self.waiting = self.waiting, []
        self.batches += [[seed for seed, _ in waiting]] if waiting else []
        for _, reply in reversed(waiting):
            reply.set_result(Turn([], [], [], "stop", 0))
        return bool(waiting)


def batches_of(plays, max_episodes=8, grace=60):
    sampler = Batches()
    with closing(Scheduler(max_episodes, sampler, grace)) as scheduler:
        scheduler.finish([scheduler.start(play) for play in plays])
    assert sampler.threads == {threading.current_thread()}
    return sampler.batches


def episode(turns, tool=lambda number: None):
    async def play(context):
        for _ in range(turns):
            await asyncio.to_thread(tool, context.number)
            await context.sample([], context.number, PARAMS)
        return sl.Trace([])

    return play


def test_requests_reach_the_sampler_together_and_in_order_whichever_tool_ends_first():
    plays = [episode(2, lambda number: time.sleep(0.02 * (3 - number)))] * 3
    assert batches_of(plays) == [[0, 1, 2]] * 2


def test_a_queued_episode_joins_the_very_next_batch():
    plays = [episode(3), episode(1), episode(0), episode(1), episode(1)]
    assert batches_of(plays, max_episodes=2) == [[0, 1], [0, 3], [0, 4]]


def test_the_caller_may_have_a_running_event_loop():
    async def notebook_cell():
        return batches_of([episode(1)] * 2)

    assert asyncio.run(notebook_cell()) == [[0, 1]]


@pytest.mark.parametrize("error", [sl.InputError("bad key"), KeyboardInterrupt()], ids=repr)
def test_an_error_in_one_episode_ends_the_wait_for_another_and_cancels_it(error):
    cancelled = []

    async def endless(context):
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(True)

    async def broken(context):
        raise error

    with pytest.raises(type(error)):
        batches_of([endless, broken], grace=0)
    assert cancelled


def test_ctrl_c_ends_a_wait_for_slow_episodes():
    async def slow(context):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(60)

    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        batches_of([slow], grace=0)
    assert time.monotonic() - start < 30


def test_a_finished_job_frees_its_sampler_without_the_garbage_collector(job, monkeypatch):
    samplers, init = [], Scheduler.__init__

    def recording(scheduler, max_episodes, sampler, grace_seconds):
        samplers.append(weakref.ref(sampler))
        init(scheduler, max_episodes, sampler, grace_seconds)

    monkeypatch.setattr(Scheduler, "__init__", recording)
    gc.disable()
    try:
        sl.grpo(**job | {"steps": 1})
        assert [sampler() for sampler in samplers] == [None]
    finally:
        gc.enable()


def test_a_script_runs_in_the_calling_thread_and_may_start_an_event_loop():
    def script(task):
        return asyncio.run(asyncio.sleep(0, threading.current_thread().name))

    with Scorer(sl.Env(rewards=[lambda task, trace: 1]), EnvConfig()) as scorer:
        (trace,) = score_scripts(scorer, [(TASK, script)])
    assert trace.reply == threading.current_thread().name
