"""Stored replies are reused where their provenance is the same, and always graded again."""

import json
import shutil
from pathlib import Path

import pytest
from mock_endpoint import GRADER, asked, call, reply
from support import read_jsonl, write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.evals import evaluate as evaluation
from stemloop.evals import regrade

READS_A_FILE = """
from pathlib import Path

def right(task, trace):
    return float(trace.reply == Path("wanted.txt").read_text())
"""
SHOP = '''
import random
from pathlib import Path
import stemloop as sl

STOCK = 3

def count():
    return STOCK

class Shop:
    def stock(self) -> int:
        """How many are left."""
        return count()

    tools = [stock]

    def score(self, trace):
        return float(Path("marks.txt").read_text())
'''


@pytest.fixture
def yes_and_no(server):
    """Two evaluations. The grader's file wanted "yes" for the first, and "no" for the second."""
    Path("g.py").write_text(READS_A_FILE)
    for word in ("yes", "no"):
        Path("wanted.txt").write_text(word)
        server.answer = reply(word)
        assert server.evaluate(out=word, model_name=word)["reward"] == 1
    return server


def test_eval_follows_a_file_that_the_grader_reads(yes_and_no):
    assert yes_and_no.evaluate(out="yes", model_name="yes")["reward"] == 0
    assert {row["reward"] for row in read_jsonl("yes/traces.jsonl")} == {0}
    assert len(yes_and_no.seen) == 24


def test_the_gate_grades_both_sides_as_the_grader_is_now(yes_and_no, tmp_path, monkeypatch):
    before = Path("yes/traces.jsonl").read_bytes()
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.chdir(moved.parent)  # the grader's relative paths start where eval ran
    found = sl.gate(candidate=moved / "yes", baseline=moved / "no")
    assert (found["verdict"], found["difference"]) == ("fail", -1)
    assert "12 of the candidate's replies another grade" in found["notes"][0]
    assert (moved / "yes/traces.jsonl").read_bytes() == before and Path.cwd() == moved.parent


@pytest.mark.parametrize(
    ("old", "new", "reward"),
    [("1.0", "0.5", 0.25), ("return FULL", "return -FULL", -0.5), ("\ndef", "\n# hm\ndef", 0.5)],
)
def test_edited_reward_code_costs_no_new_reply(server, old, new, reward):
    first = server.evaluate()
    Path("g.py").write_text(GRADER.replace(old, new))
    second = server.evaluate()
    assert (second["reward"], len(server.seen)) == (reward, 12)
    assert (second["grader"] == first["grader"]) == (reward == 0.5)


def test_a_grader_that_cannot_be_loaded_is_asked_for(server):
    server.evaluate(out="a")
    server.evaluate(out="b")
    Path("g.py").write_text(GRADER.replace("1.0", "0.5"))
    server.evaluate(out="c")
    Path("g.py").rename("moved.py")
    with pytest.raises(sl.InputError, match=r"g\.py: no such file.*--stored-grades"):
        sl.gate(candidate="a", baseline="b")
    assert sl.gate(candidate="a", baseline="c", env="moved.py:right")["candidate"]["mean"] == 0.25
    found = sl.gate(candidate="a", baseline="b", stored_grades=True)
    assert found["candidate"]["mean"] == 0.5 and "stored grades were used" in found["notes"][0]
    with pytest.raises(sl.InputError, match="different graders"):
        sl.gate(candidate="a", baseline="c", stored_grades=True)


def test_the_gate_takes_a_secret_again_and_does_not_store_it(server, monkeypatch):
    Path("g.py").write_text(
        f"import stemloop{GRADER}\ndef env(api_key):\n    return stemloop.Env(rewards=[right])"
    )
    for out in "ab":
        server.evaluate(env="g.py:env", env_args={"api_key": "hunter2hunter2"}, out=out)
    monkeypatch.setattr(regrade, "_GRADERS", {})  # as in another process
    line = ["gate", "--candidate=a", "--baseline=b"]
    assert CliRunner().invoke(app, line).exit_code == 2
    assert CliRunner().invoke(app, [*line, "--env-arg=api_key=hunter2hunter2"]).exit_code == 4
    assert "hunter2" not in Path("a/gate.json").read_text()


def test_evaluations_that_were_moved_alone_are_graded_again(yes_and_no):
    Path("evals").mkdir()
    for name in ("yes", "no"):
        shutil.move(name, "evals")
    assert sl.gate(candidate="evals/yes", baseline="evals/no")["verdict"] == "fail"


def test_a_grader_from_python_grades_both_sides_too(server, monkeypatch):
    def make(marks):
        return lambda task, trace: marks

    server.evaluate(env=make(1.0), out="a")
    server.evaluate(env=make(0.5), out="b")
    assert sl.gate(candidate="a", baseline="b")["difference"] == 0
    monkeypatch.setattr(regrade, "_GRADERS", {})  # as in another process
    with pytest.raises(sl.InputError, match="a Python object of another process"):
        sl.gate(candidate="a", baseline="b")
    assert sl.gate(candidate="a", baseline="b", env=make(0.25))["baseline"]["mean"] == 0.25


def test_a_mended_label_or_more_tasks_cost_only_the_new_questions(server):
    server.evaluate(limit=4)
    rows = [row | {"answer": row["prompt"]} for row in read_jsonl("t.jsonl")]
    assert server.evaluate(data=write_jsonl("t.jsonl", rows))["reward"] == 1
    assert len(server.seen) == 12 and not Path("e/earlier").exists()
    rows[0]["prompt"] = "another"
    server.evaluate(data=write_jsonl("t.jsonl", rows))
    assert list(map(asked, server.seen[12:])) == ["another"]


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0.5},
        {"max_new_tokens": 9},
        {"seed": 1},
        {"template_args": {"a": 1}},
        {"request": {"effort": "low"}},
        {"fresh": True},
        {"fresh": True, "model_name": "n"},
    ],
    ids=str,
)
def test_other_settings_play_again_and_keep_the_earlier_replies(server, change):
    server.evaluate(limit=2)
    paid = Path("e/traces.jsonl").read_bytes()
    server.evaluate(limit=2, **change)
    assert len(server.seen) == 4 and Path("e/earlier/eval-1/traces.jsonl").read_bytes() == paid
    assert len(sl.leaderboard(".")["boards"][0]["rows"]) == 1


def test_fewer_tasks_lose_no_reply(server):
    server.evaluate()
    assert server.evaluate(limit=2)["n"] == 2 and len(server.seen) == 12
    assert len(read_jsonl("e/earlier/eval-1/traces.jsonl")) == 12


def test_another_models_results_are_not_replaced(server, tiny):
    server.evaluate()
    paid = {file: file.read_bytes() for file in Path("e").iterdir()}
    for other in ({"model_name": "n"}, {"model": tiny()}):
        with pytest.raises(sl.InputError, match="replies of another model, m at http"):
            server.evaluate(**other)
    assert {file: file.read_bytes() for file in Path("e").iterdir()} == paid


@pytest.mark.parametrize("samples", [1, 12])
def test_a_broken_grader_stops_the_job_and_loses_no_reply(server, samples):
    options = {"samples": samples, "temperature": 1}
    with pytest.raises(sl.StemloopError, match="keeps failing"):
        server.evaluate(env=lambda task, trace: 1 / 0, concurrency=1, **options)
    assert len(server.seen) < 100
    assert server.evaluate(**options)["reward"] == 0.5
    assert len(server.seen) <= 12 * samples + 1  # one may have been under way


def test_grading_stored_replies_loads_no_model(job, tmp_path, monkeypatch):
    rows = [{"prompt": "hi"}, {"prompt": "ho"}, {"prompt": "too long " * 20}]
    options = {"model": job["model"], "env": job["env"], "out": tmp_path / "e", "max_new_tokens": 4}
    options |= {"data": write_jsonl(job["data"], rows), "max_prompt_tokens": 50}
    first = sl.evaluate(**options)
    stored = (tmp_path / "e/traces.jsonl").read_bytes()
    monkeypatch.setattr(evaluation, "open_model_rollouts", None)
    assert sl.evaluate(**options) == first and first["too_long"] == 1
    assert (tmp_path / "e/traces.jsonl").read_bytes() == stored


@pytest.fixture
def shop(server):
    Path("shop.py").write_text(SHOP)
    Path("marks.txt").write_text("1")
    calling = reply(tool_calls=[call("stock", "{}")])
    server.answer = lambda body: calling if len(body["messages"]) == 1 else reply(asked(body))
    return lambda **options: server.evaluate(**{"env": "shop.py:Shop", "limit": 1} | options)


def test_an_episodes_own_score_is_worked_out_again(shop, server):
    assert shop()["reward"] == 1
    Path("marks.txt").write_text("0.5")
    assert shop()["reward"] == 0.5
    Path("shop.py").write_text(SHOP.replace("return float(", "return -float("))
    assert (shop()["reward"], len(server.seen)) == (-0.5, 2)


def test_an_episode_with_chance_in_it_keeps_its_score_until_the_code_changes(shop, server):
    chancy = SHOP.replace("return count()", "self.n = random.random(); return self.n")
    Path("shop.py").write_text(chancy.replace('float(Path("marks.txt").read_text())', "self.n"))
    first = shop()["reward"]
    assert (
        shop()["reward"]
        == first
        == float(read_jsonl("e/traces.jsonl")[0]["messages"][-1]["content"])
    )
    Path("shop.py").write_text(chancy)
    with pytest.raises(sl.InputError, match="go another way now"):
        sl.gate(candidate="e", baseline="e")
    assert (shop()["reward"], len(server.seen)) == (1, 4)


def test_a_score_that_now_raises_fails_the_stored_episode(shop, server):
    shop(limit=2)
    Path("shop.py").write_text(
        SHOP.replace("return float(", "return 1 / int(trace.task_id) * float(")
    )
    summary = shop(limit=2)
    assert (summary["reward"], summary["failed"], len(server.seen)) == (0.5, 0.5, 4)


def test_a_reply_that_was_cut_off_is_scored_again(shop, server):
    server.answer = reply("Let me", finish="length", tool_calls=[call("stock", "{}")])
    shop()
    Path("marks.txt").write_text("0.5")
    assert (shop()["reward"], shop()["truncated"], len(server.seen)) == (0.5, 1, 1)


def test_an_outage_in_score_stays_masked_and_loses_no_reply(shop, server):
    down = "if Path('down' + trace.task_id).exists(): raise ConnectionError\n        return float("
    Path("shop.py").write_text(SHOP.replace("return float(", down))
    shop(limit=2, out="new")
    Path("down0").touch(), Path("down1").touch()
    with pytest.raises(sl.StemloopError, match="ConnectionError"):
        shop(limit=2)
    Path("down1").unlink()
    summary = shop(limit=2)
    assert (summary["errors"], summary["failed"]) == (0.5, 0)
    assert sl.gate(candidate="new", baseline="e")["baseline"]["errors"] == 1
    Path("down0").unlink()
    assert (shop(limit=2)["errors"], len(server.seen)) == (0, 8)


@pytest.mark.parametrize("stock", [3, 4])
def test_episodes_whose_code_was_not_recorded_are_checked_by_a_replay(shop, server, stock):
    summary = shop()
    del summary["code"]
    Path("e/summary.json").write_text(json.dumps(summary))
    Path("shop.py").write_text(SHOP.replace("STOCK = 3", f"STOCK = {stock}"))
    shop()
    assert read_jsonl("e/traces.jsonl")[0]["messages"][-1]["content"] == str(stock)
    assert len(server.seen) == (2 if stock == 3 else 4)


def test_a_tools_passing_failure_is_not_held_against_the_model(shop, server):
    fussy = "if task.id == '0' or Path('broken' + task.id).exists(): raise OSError\n"
    fussy += "        return count()"
    Path("shop.py").write_text(
        SHOP.replace("stock(self)", "stock(self, task: sl.Task)").replace("return count()", fussy)
    )
    shop(limit=3, out="new")
    Path("broken1").touch()
    assert shop(limit=3)["failed"] == 2 / 3
    Path("broken1").unlink()
    found = sl.gate(candidate="new", baseline="e")
    assert (found["difference"], found["baseline"]["errors"]) == (0, 1)
    server.seen.clear()
    assert shop(limit=3)["failed"] == 1 / 3 and len(server.seen) == 2


def test_the_gate_is_refused_once_the_labels_have_changed(server):
    server.evaluate()
    write_jsonl("t.jsonl", [row | {"answer": "7"} for row in read_jsonl("t.jsonl")])
    with pytest.raises(sl.InputError, match=r"t\.jsonl changed after the evaluations"):
        sl.gate(candidate="e", baseline="e")


def test_a_higher_limit_on_turns_or_a_tools_time_plays_again(server):
    def stock() -> int:
        """How many are left."""
        return 3

    for turns, seconds in [(2, 60), (3, 60), (3, 90)]:
        env = sl.Env(tools=[stock], rewards=[lambda task, trace: 1.0], max_turns=turns)
        server.evaluate(env=env, limit=1, tool_timeout=seconds)
    assert len(server.seen) == 3


def test_edited_tools_are_played_again_and_not_compared_with_the_old(shop, server):
    shop(out="a"), shop(out="b")
    Path("shop.py").write_text(SHOP.replace("STOCK = 3", "STOCK = 4"))
    shop(out="a")
    assert json.loads(Path("a/traces.jsonl").read_text())["messages"][-1]["content"] == "4"
    with pytest.raises(sl.InputError, match="different tools"):
        sl.gate(candidate="a", baseline="b")
