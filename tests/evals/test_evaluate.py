import itertools
import signal
import subprocess
import sys
import threading
import time

import pytest
from mock_endpoint import asked, call, reply
from support import free_port, read_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.evals.breakdown import assign_slices, pass_at_k, pass_hat_k
from stemloop.evals.reply_store import ReplyStore
from stemloop.rollout.scheduler import Scheduler
from stemloop.serving.config import ServeConfig
from stemloop.serving.serve import open_server

KEY = "sk-0123456789abcdef"


def test_an_endpoint_is_measured(server):
    shown = CliRunner().invoke(app, [*server.line, "--slice", "shop"]).stdout
    assert "50.0% [" in shown and "7 in, 3 out" in shown and "difficulty" in shown
    summary = server.evaluate(slices=["shop"])
    assert len(server.seen) == 12 and summary["model"] == {"name": "m", "sha256": None}
    assert (summary["n"], summary["reward"], summary["sampled_tokens"]) == (12, 0.5, 36)
    assert summary["intervals"]["reward"][0] < 0.5 < summary["intervals"]["reward"][1]
    assert {k: v["reward"] for k, v in summary["slices"]["difficulty"].items()} == {"a": 1, "b": 0}
    assert read_jsonl("e/traces.jsonl")[5]["meta"]["slices"] == {"difficulty": "b", "shop": "2"}
    (row,) = sl.leaderboard("e")["boards"][0]["rows"]
    assert row["tokens"] == {"prompt": 7, "completion": 3} and row["latency"]["p50"] > 0
    with pytest.raises(sl.InputError, match="did you mean 'shop'"):
        server.evaluate(slices=["shops"])


def test_a_key_is_sent_only_if_named_and_never_stored(server, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-this-host")
    monkeypatch.setenv("MINE", KEY)
    server.evaluate(limit=1)
    assert server.keys == {None}
    server.script = [(400, {}, f"no good, {KEY}")]
    assert server.evaluate(limit=2, api_key_env="MINE", concurrency=1)["errors"] == 0.5
    assert server.keys == {None, f"Bearer {KEY}"}
    assert all(KEY not in file.read_text() for file in (tmp_path / "e").iterdir())
    assert "no good" in caplog.text and KEY not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key_env": "NOT_SET"}, "variable that is set"),
        ({"model": "http://127.0.0.1/v1?api-key=1"}, "must hold no key"),
        ({"model": "http://sk-1@127.0.0.1/v1"}, "use --api-key-env"),
        ({"request": {"messages": []}}, "can't be set"),
        ({"model": "folder", "model_name": "m"}, "is for an endpoint"),
        ({"model": "folder", "samples": 2}, "pass --temperature"),
        ({}, r"lists 2 models \(a, b\); pass --model-name"),
        ({"model_name": "a"}, "HTTP 401.*--api-key-env"),
    ],
)
def test_bad_options_write_nothing(server, tmp_path, options, message):
    server.models, server.answer = ["a", "b"], (401, {}, "")
    with pytest.raises(sl.InputError, match=message):
        server.evaluate(**options)
    assert not (tmp_path / "e").exists()


def test_passing_failures_are_retried(server):
    times = []

    def noted(answer, wait=0):
        return lambda body: (times.append(time.monotonic()), time.sleep(wait), answer)[2]

    server.script = [noted((429, {"Retry-After": "0.2"}, "")), noted((500, {}, ""))]
    server.script += [noted(reply("late"), wait=1.5), (200, {}, "<html>")]
    assert server.evaluate(limit=1, request_timeout=1)["reward"] == 1
    assert len(server.seen) == 5 and times[1] - times[0] >= 0.2


def test_an_endpoint_that_never_works_stops_the_job(server):
    server.answer = 500, {}, "down"
    with pytest.raises(sl.StemloopError, match="HTTP 500: down"):
        server.evaluate(retries=0, samples=20)
    assert len(server.seen) < 30
    with pytest.raises(sl.StemloopError, match=r"every episode fails.*ConnectError"):
        server.evaluate(model=f"http://127.0.0.1:{free_port()}/v1", model_name="m", retries=0)


def test_the_newer_name_of_the_token_limit_is_used_if_asked_for(server):
    server.script = [(400, {}, "Unsupported: 'max_tokens'. Use 'max_completion_tokens' instead.")]
    server.evaluate(limit=2, concurrency=1, request={"temperature": None, "effort": "low"})
    assert len(server.seen) == 3
    assert server.seen[2].keys() == {"model", "messages", "max_completion_tokens", "effort"}


def test_requests_run_side_by_side_up_to_the_limit(server):
    together, active, most = threading.Barrier(3, timeout=20), [], []

    def answer(body):
        active.append(1)
        together.wait()
        time.sleep(0.02)
        most.append(len(active))
        active.pop()
        return reply("0")

    server.answer = answer
    assert server.evaluate(concurrency=3)["errors"] == 0 and max(most) == 3


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def test_tools_bad_calls_and_cut_replies(server):
    env = sl.Env(tools=[double], rewards=[lambda task, trace: float("42" in trace.reply)])
    calls = [call("double", '{"number": 2'), call("double", '{"number": 21}')]
    server.script = [reply(tool_calls=calls), reply("42"), reply("4", finish="length")]
    server.script += [reply(tool_calls=calls[1:]), (400, {}, "maximum context length is 9")]
    summary = server.evaluate(env=env, limit=3, concurrency=1)
    _, said, result, complaint = server.seen[1]["messages"]
    assert (result["tool_call_id"], result["content"]) == (said["tool_calls"][0]["id"], "42")
    assert complaint["role"] == "user" and "can't be read" in complaint["content"]
    assert server.seen[0]["tools"][0]["function"]["name"] == "double"
    rows = read_jsonl("e/traces.jsonl")
    assert [row["status"] for row in rows] == ["ok", "truncated", "truncated"]
    assert rows[0]["meta"]["broken_calls"] == 1 and rows[0]["meta"]["usage"]["prompt_tokens"] == 14
    assert (summary["reward"], summary["errors"]) == (1 / 3, 0)


def test_its_traces_teach_a_local_model(server, tiny):
    env = sl.Env(tools=[double], rewards=[lambda task, trace: 1.0])
    calling = reply(tool_calls=[call("double", '{"number": 21}')])
    server.answer = lambda body: reply("It is 42.") if asked(body) == "42" else calling
    server.evaluate(env=env, limit=2)
    run = sl.sft(model=tiny(), data="e/traces.jsonl", out="run", steps=1, batch_size=2)
    assert run.metrics[-1]["n"] == 2 and run.metrics[-1]["trained_tokens"] > 60


def test_pass_at_k_and_pass_hat_k_are_unbiased():
    for passes, k in itertools.product(range(6), range(1, 6)):
        picks = list(itertools.combinations([1] * passes + [0] * (5 - passes), k))
        assert pass_at_k(5, passes, k) == pytest.approx(sum(map(any, picks)) / len(picks))
        assert pass_hat_k(5, passes, k) == pytest.approx(sum(map(all, picks)) / len(picks))


def test_several_samples(server):
    server.script = [reply(text) for text in "00x" + "000"]
    summary = server.evaluate(limit=2, samples=3, temperature=1, concurrency=1)
    assert (summary["n"], summary["tasks"], summary["clusters"]) == (6, 2, 2)
    assert summary["pass_at_k"] == pytest.approx({"1": 5 / 6, "2": 1, "3": 1})
    assert summary["pass_hat_k"] == pytest.approx({"1": 5 / 6, "2": 2 / 3, "3": 1 / 2})
    assert len({body["seed"] for body in server.seen}) == 6


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_evaluation_goes_on_where_it_was(server, tmp_path, stop):
    release, progress = threading.Event(), tmp_path / "e/progress.jsonl"
    server.script = [server.answer] * 5 + [lambda body: (release.wait(60), reply(""))[1]]
    command = [sys.executable, "-X", "importtime", "-m", "stemloop", *server.line]
    with (
        open("log", "w") as log,
        subprocess.Popen([*command, "--concurrency=1"], stderr=log) as job,
    ):
        while len(server.seen) < 6 or not progress.exists() or progress.read_text().count("\n") < 6:
            assert job.poll() is None
            time.sleep(0.02)
        job.send_signal(stop)
    release.set()
    assert job.returncode in (130, -9) and " torch\n" not in (tmp_path / "log").read_text()
    with progress.open("a") as file:
        file.write('{"task_id": "5", "rew')
    with pytest.raises(sl.InputError, match="unfinished"):
        sl.gate(candidate="e", baseline="e")
    assert server.evaluate()["reward"] == 0.5 and not progress.exists()
    assert sorted(int(asked(body)) for body in server.seen[6:]) == list(range(5, 12))


def test_only_errors_are_tried_again_and_the_verdict_goes(server, tmp_path):
    working = server.answer
    server.answer = lambda body: working(body) if asked(body) == "11" else (500, {}, "")
    for _ in range(2):  # the second time, every request fails
        assert server.evaluate(retries=0, concurrency=1)["errors"] == 11 / 12
    sl.gate(candidate="e", baseline="e")
    server.answer, server.seen = working, []
    assert server.evaluate()["errors"] == 0 and len(server.seen) == 11
    assert not (tmp_path / "e/gate.json").exists()


def test_a_reward_may_fail_on_many_tasks_in_a_row(server):
    def rarely(task, trace):
        return 1.0 if task.id == "11" else None

    for _ in range(2):
        assert server.evaluate(env=rarely, concurrency=1)["errors"] == 11 / 12
    with pytest.raises(sl.StemloopError, match="keeps failing"):
        server.evaluate(env=lambda task, trace: 1 / 0)


def test_another_model_behind_the_same_name_is_not_mixed_in(server):
    server.script = [reply("old")] * 3 + [(400, {}, "")]
    server.evaluate(limit=4, concurrency=1)
    server.answer = reply("new", model="m-2")
    server.evaluate(limit=4)
    assert [row["messages"][-1]["content"] for row in read_jsonl("e/traces.jsonl")] == ["new"] * 4


def test_a_local_model_resumes_to_the_same_result(job, tmp_path, monkeypatch):
    def first_token(task, trace):
        return trace.turns[0].tokens[0] / 300

    started, start = [], Scheduler.start
    monkeypatch.setattr(Scheduler, "start", lambda *given: started.append(1) or start(*given))
    options = {"model": job["model"], "data": job["data"], "env": first_token, "max_new_tokens": 4}
    options |= {"samples": 2, "temperature": 1, "max_episodes": 2, "out": tmp_path / "e"}

    def interrupted(journal, traces, add=ReplyStore.add):
        add(journal, traces)
        if len(journal.traces) >= 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ReplyStore, "add", interrupted)
        sl.evaluate(**options)
    stored = len(read_jsonl(tmp_path / "e/progress.jsonl")) - 1
    resumed = sl.evaluate(**options)
    assert stored in (5, 6) and len(started) == 16 + 16 - stored
    whole = sl.evaluate(**options | {"out": tmp_path / "whole"})
    assert resumed["reward"] == whole["reward"] and whole["latency"]["p95"] > 0
    assert len({row["reward"] for row in read_jsonl(tmp_path / "e/traces.jsonl")}) > 8


def test_a_served_model_scores_as_it_does_locally(job, tiny, tmp_path):
    def length(task, trace):
        return sum(map(ord, trace.reply)) % 97 / 97

    options = {"env": length, "data": job["data"], "max_new_tokens": 6}
    port, rewards = free_port(), []
    for model in (tiny(), tiny(seed=1)):  # behind one name, and into one folder
        config = ServeConfig(model=model, name="m", port=port, backend={"device": "cpu"})
        with open_server(config) as server:
            remote = sl.evaluate(model=f"{server['url']}/v1", out=tmp_path / "remote", **options)
        local = sl.evaluate(model=model, out=tmp_path / "local", fresh=True, **options)
        assert (remote["reward"], remote["tokens"]) == (local["reward"], local["tokens"])
        rewards.append(local["reward"])
    assert rewards[0] != rewards[1]
    assert sl.gate(candidate=tmp_path / "local", baseline=tmp_path / "remote")["difference"] == 0


def test_the_variants_of_a_scenario_share_a_slice_in_any_environment():
    infos = [{"scenario_id": "late_v1"}, {"scenario_id": "late_v2", "scenario": "mine"}, {}]
    tasks = [sl.Task(str(i), [], info=info, cluster="late") for i, info in enumerate(infos)]
    expected = {"0": {"scenario": "late"}, "1": {"scenario": "mine"}, "2": {}}
    assert assign_slices(tasks, []) == expected
