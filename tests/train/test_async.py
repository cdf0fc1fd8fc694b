"""Several turns and staleness, on a tiny real model."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from support import noise, read_jsonl, write_jsonl

import stemloop as sl
from stemloop.train.trainer import TaskOrder


class Chatter:
    """Three turns, rewarded for tokens with low ids."""

    def step(self, trace):
        return "go on" if len(trace.turns) < 3 else None

    def score(self, trace):
        tokens = [token for turn in trace.turns for token in turn.tokens]
        return sum(2 <= token < 100 for token in tokens) / len(tokens)


@pytest.fixture
def chatty(job, tiny, tmp_path):
    """A model that often ends its turn."""
    model = tmp_path / "model"
    sl.export(model=tiny(), out=model)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(200, 264)]}))
    return job | {"model": model, "env": Chatter, "max_new_tokens": 24, "eval_data": None}


def train_rows(run):
    return [row for row in run.metrics if row["phase"] == "train"]


def rollouts(run):
    return [read_jsonl(file) for file in sorted(run.path.glob("rollouts/train-*"))]


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.slow
def test_a_reward_over_several_turns_rises(chatty, staleness):
    options = {"steps": 20, "group_size": 12, "max_staleness": staleness, "max_new_tokens": 10}
    rows = train_rows(sl.grpo(**chatty | options | {"seed": 1}))
    assert min(row["reward"] for row in rows[-2:]) > rows[0]["reward"] + 0.15
    assert max(row["staleness"] for row in rows) == staleness and rows[0]["turns"] > 2
    assert (max(row["logprob_gap"] for row in rows) < 1e-4) == (staleness == 0)


def test_the_tree_and_the_plain_pass_make_the_same_run_of_several_turns(chatty, tmp_path):
    tree = sl.grpo(**chatty | {"lr": 1e-4})
    plain = sl.grpo(**chatty | {"lr": 1e-4, "out": tmp_path / "p", "backend.prefix_tree": False})
    for ours, theirs in zip(train_rows(tree), train_rows(plain), strict=True):
        assert ours["reward"] == theirs["reward"]
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)


def test_weights_change_under_episodes_in_flight_and_each_token_says_so(chatty):
    trained = threading.Event()

    class Late(Chatter):
        def reset(self, task):
            self.waits = task.id not in first

        def step(self, trace):
            assert not self.waits or trained.wait(30)
            return super().step(trace)

    first = [str(i) for i in TaskOrder(range(8), 0).take(2)]
    options = {"env": Late, "max_staleness": 1, "algo.updates": 2}
    run = sl.grpo(**chatty | options, on_step=lambda row: trained.set())
    longer = [trace["turns"] for trace in rollouts(run)[1] if len(trace["turns"]) > 1]
    assert longer and all(set(turns[1]["versions"]) == {1} for turns in longer)
    assert any(turns[0]["versions"][0] == 0 for turns in longer)
    assert all(len(t["versions"]) == len(t["tokens"]) for turns in longer for t in turns)
    assert [row["staleness"] for row in train_rows(run)] == [0, 1]


def some_flat(task, trace):
    return noise(task, trace) if int(task.id) % 3 else 0.0


KILLER = """
import os, signal, sys
sys.path.insert(0, {folder!r})
from test_async import some_flat

def reward(task, trace):
    if os.environ.get("KILL") and trace.group_id.startswith("4."):
        os.kill(os.getpid(), signal.SIGKILL)
    return some_flat(task, trace)
"""


@pytest.mark.slow
def test_after_a_kill_every_task_is_trained_exactly_once(job, tmp_path):
    (tmp_path / "env.py").write_text(KILLER.format(folder=os.path.dirname(__file__)))
    data = write_jsonl(tmp_path / "many.jsonl", [{"prompt": f"say {i}"} for i in range(200)])
    job |= {"env": f"{tmp_path}/env.py:reward", "data": data, "steps": 7, "save_every": 2}
    job |= {"max_staleness": 2, "prompts_per_step": 4, "algo.refill": 2}
    write_jsonl(job["eval_data"], [{"prompt": "held out"}])
    command = [
        sys.executable,
        "-m",
        "stemloop",
        "grpo",
        *(f"--set={k}={v}" for k, v in job.items()),
    ]
    variables = os.environ | {"KILL": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run(command, env=variables).returncode == -signal.SIGKILL
    state = json.loads((job["out"] / "checkpoints/step-000002/state.json").read_text())
    assert len(state["pending"]) == 8
    run = sl.grpo(**job | {"max_staleness": 1, "prompts_per_step": 3})
    seen = Counter(int(trace["task_id"]) for step in rollouts(run) for trace in step)
    assert len(seen) > 2 * 4 + 5 * 3  # there were refills
    assert seen == dict.fromkeys(TaskOrder(range(200), 0).take(len(seen)), job["group_size"])
    assert [row["step"] for row in train_rows(run)] == [*range(1, 8)]


def test_stale_samples_must_be_corrected(job):
    with pytest.raises(sl.InputError, match="max_staleness needs algo"):
        sl.grpo(**job | {"max_staleness": 1, "algo.correction": "none"})


def test_reset_may_give_the_prompt(job, tmp_path):
    (tmp_path / "game.py").write_text(
        "class Game:\n"
        "    def __init__(self, word): self.word = word\n"
        "    def reset(self, task): return f\"{self.word} {task.info['secret']}\"\n"
        "    def score(self, trace): return len(trace.reply)\n"
    )
    data = write_jsonl(tmp_path / "secrets.jsonl", [{"secret": 7}])
    options = {"env": f"{tmp_path}/game.py:Game", "env_args": {"word": "Guess"}, "data": data}
    run = sl.grpo(**job | options | {"eval_data": None})
    assert {trace["messages"][0]["content"] for trace in rollouts(run)[0]} == {"Guess 7"}


def test_ctrl_c_with_tools_in_flight_saves_the_last_step_and_stops_them(chatty):
    threads, first = [], [str(i) for i in TaskOrder(range(8), 0).take(2)]

    class Endless(Chatter):
        def reset(self, task):
            threads.append(threading.current_thread())
            while task.id not in first:
                time.sleep(0.01)

    options = {"steps": 4, "max_staleness": 2}
    with pytest.raises(KeyboardInterrupt):
        sl.grpo(**chatty | options | {"env": Endless}, on_step=lambda _: signal.raise_signal(2))
    for thread in threads:
        thread.join(20)
    assert len(threads) == 24 and not any(thread.is_alive() for thread in threads)
    first += map(str, range(8))
    run = sl.grpo(**chatty | options | {"env": Endless})
    assert sorted(int(trace["task_id"]) for step in rollouts(run) for trace in step[::4]) == [
        *range(8)
    ]
