import json
import subprocess
import sys

import pytest
from support import read_jsonl, write_jsonl
from typer.main import get_command
from typer.testing import CliRunner

from stemloop.cli.main import app
from stemloop.utils.console import escape_controls


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "r.py").write_text("def size(task, trace):\n print('hi')\n return len(trace.reply)")
    write_jsonl("q.jsonl", [{"question": "Which?", "choices": ["x", "y"], "answer": "B"}])
    write_jsonl("a.jsonl", [{"reply": "B"}])


def test_train_evaluate_and_export(tiny, tmp_path):
    (tmp_path / "c.yaml").write_text("steps: 9\nlr: 1e-5\ngroup_size: 2\nprompts_per_step: 1")
    common = "--env mcq --data q.jsonl --max-new-tokens 4 --set rewards.r.py:size=0.1"
    train = f"grpo --model {tiny()} {common} --eval-data q.jsonl --out run --config c.yaml"
    result = json.loads(run(f"{train} --steps 2 --lr 0.5 --set lr=0.25 --json").stdout)
    assert result["steps"] == 2 and read_jsonl("run/metrics.jsonl")[1]["lr"] == 0.25
    assert list(result["after"]["rewards"]) == ["accuracy", "format", "size"]
    assert "best constant answer" in run(f"{train} --steps 2").stdout
    assert run("export --model run --out merged").exit_code == 0
    summary = json.loads(run(f"eval --model merged {common} --out eval --json").stdout)
    assert summary["reward"] == result["after"]["reward"]
    assert "not empty" in run("export --model run --out merged").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("grpo --env mcq --data q.jsonl --out o", "model is required"),
        ("grpo --model m --env mcq --out o", "pass --data"),
        ("grpo --model m --env mcq --data gone.jsonl --out o", "gone.jsonl"),
        ("grpo --model m --env mcq --data q.jsonl --out q.jsonl", "not a folder"),
        ("grpo --model m --env mcq --data q.jsonl --out o --set algo.k1=1", "'algo.kl'"),
        ("grpo --model m --env mcq --data q.jsonl --out o --set lr", "key=value"),
        ("grpo --model m --env mcq --data q.jsonl --out o --set on_step=1", "unknown option"),
        ("grpo --model m --env mcq --data q.jsonl --out o --steps 0", "steps"),
        ("eval --model ./gone --env mcq --data q.jsonl --out o", "gone"),
        ("score a.jsonl --env mcq --data q.jsonl --out q.jsonl", "overwrite"),
        ("tasks --env mcq --out o", "from a file"),
        ("tasks --env triage --split tset --out o", "did you mean 'test'"),
        ("convert gone.yaml", "gone.yaml"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(tmp_path, line, message):
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "o").exists()


def test_a_failure_while_running_is_exit_code_1(tmp_path):
    (tmp_path / "r.py").write_text("def broken(task, trace): return 1 / 0")
    result = run("score a.jsonl --env r.py:broken --data q.jsonl --out o --json")
    assert result.exit_code == 1 and "ZeroDivisionError" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("line", "heavy"),
    [
        ("--help", {"torch", "pydantic", "transformers", "yaml", "rich"}),
        ("score a.jsonl --env mcq --data q.jsonl --out o", {"torch", "transformers"}),
        ("tasks --env triage --count 2 --out o", {"torch", "transformers"}),
    ],
)
def test_light_commands_import_nothing_heavy(line, heavy):
    command = [sys.executable, "-X", "importtime", "-m", "stemloop", *line.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {row.rpartition("|")[2].strip() for row in log.splitlines()}
    assert "typer" in imported and not imported & heavy


def test_a_models_text_cannot_steer_the_terminal():
    assert escape_controls("a\x1b[2J\rb\n") == "a\\x1b[2J\\rb\n"


def test_help_groups_every_command_by_stage_and_explains_every_flag():
    text, commands = run("--help").stdout, get_command(app).commands
    stages = ["Prepare data:", "ingest", "Train:", "grpo", "Evaluate:", "gate", "Release:", "serve"]
    words = [line.strip().split("  ")[0] for line in text.splitlines()]
    assert [word for word in words if word in stages] == stages and set(commands) <= set(words)
    for name, command in commands.items():
        assert command.help and all(parameter.help for parameter in command.params), name
