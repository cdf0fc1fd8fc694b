"""Subclasses of Env in a user's own file."""

import json
import subprocess
import sys

import pytest
from support import read_jsonl, write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app

SUMS = '''
import random

import stemloop as sl
from stemloop.envs import Row, make_task


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def right(task, trace):
    return float(trace.reply == str(task.info["a"] + task.info["b"]))


def solve(task):
    return (yield {"name": "add", "arguments": {key: task.info[key] for key in "ab"}})


def ask(a, b):
    return [{"role": "user", "content": f"What is {a} plus {b}?"}]


class Sums(sl.Env):
    generated_splits = ("train", "test")
    pass_reward_name = "right"
    skips_unlabelled_rows = True

    def __init__(self, largest=10**6):
        rewards = {"right": right, "never": lambda task, trace: 0}
        super().__init__(tools=[add], rewards=rewards, reference=solve)
        self.largest = largest

    def tasks_from_row(self, row: Row):
        a, b = map(int, str(row.get("sum")).split("+"))
        return [self.with_tools(make_task(row, ask(a, b), a=a, b=b))]

    def generate_tasks(self, split, count, seed):
        rng = random.Random(f"{split} {seed}")
        pairs = [rng.sample(range(self.largest), 2) for _ in range(count)]
        return [
            self.with_tools(sl.Task(f"{split}-{i}", ask(a, b), info={"a": a, "b": b}))
            for i, (a, b) in enumerate(pairs)
        ]

    def faulty_reference(self, task):
        return "-1"
'''
# It overrides nothing, and its attributes have the names that a user might well choose.
PLAIN = """
import stemloop as sl


class Quiz(sl.Env):
    splits = {"test": "test.jsonl"}
    max_new_tokens = "many"

    def __init__(self):
        self.agent, self.pass_reward, self.is_interactive = "Ann", 1.0, False
        super().__init__(rewards=[self.right], reference=lambda task: task.info["answer"])

    def has_passed(self, task, trace):
        return trace.reply == task.info["answer"]

    def right(self, task, trace):
        return self.pass_reward * self.has_passed(task, trace)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.py").write_text(SUMS)
    (tmp_path / "quiz.py").write_text(PLAIN)


def run(command):
    result = CliRunner().invoke(app, [*command.split(), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_a_subclass_generates_tasks_and_demonstrations(tmp_path):
    run(
        "tasks --env sums.py:Sums --env-arg largest=9 --split test --count 4 --out t.jsonl "
        "--traces log.jsonl --mistakes 0.25"
    )
    rows, traces = read_jsonl(tmp_path / "t.jsonl"), read_jsonl(tmp_path / "log.jsonl")
    assert [row["id"] for row in rows] == [f"test-{i}" for i in range(4)]
    assert all(row["a"] < 9 and row["tools"][0]["function"]["name"] == "add" for row in rows)
    assert sorted(trace["passed"] for trace in traces) == [False, True, True, True]


def test_a_subclass_reads_its_own_rows(tmp_path):
    rows = [{"Sum": "1+2"}, {"sum": "?", "unlabelled": True}]
    (task,) = sl.tasks(env="sums.py:Sums", data=write_jsonl(tmp_path / "d.jsonl", rows))
    assert task.messages[0]["content"] == "What is 1 plus 2?" and len(task.tools) == 1
    with pytest.raises(sl.InputError, match=r"d\.jsonl, line 3: invalid literal"):
        sl.tasks(env="sums.py:Sums", data=write_jsonl(tmp_path / "d.jsonl", [*rows, {"sum": "?"}]))


def test_a_subclass_is_audited():
    report = run("audit --env sums.py:Sums --limit 8")
    passes = {policy["name"]: policy["pass_rate"] for policy in report["policies"]}
    assert not report["holes"] and passes["reference"] == 1
    assert passes["empty"] == passes["prompt echoed"] == 0


def test_a_subclass_may_have_attributes_of_its_own(tmp_path):
    rows = [{"prompt": f"Double {n}.", "answer": str(2 * n)} for n in range(11, 31)]
    write_jsonl(tmp_path / "d.jsonl", rows)
    run("tasks --env quiz.py:Quiz --data d.jsonl --traces log.jsonl")
    traces = read_jsonl(tmp_path / "log.jsonl")
    assert [(trace["scores"], trace["passed"]) for trace in traces] == [({"right": 1}, True)] * 20
    assert not run("audit --env quiz.py:Quiz --data d.jsonl")["holes"]


def test_an_agent_is_added_to_a_copy():
    def agent(task, base_url):
        return 1

    env = sl.Env(rewards={"a": lambda task, trace: 1}, weights={"a": 2})
    played = env.with_agent(agent)
    assert (played.external_agent, played.weights) == (agent, {"a": 2, "agent": 1})
    assert (env.external_agent, env.weights) == (None, {"a": 2})


def test_a_built_in_environment_is_imported_only_when_it_is_named():
    program = (
        "import sys, stemloop as sl\n"
        "sl.tasks(env='sums.py:Sums', count=1)\n"
        "assert 'stemloop.envs.retail' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
