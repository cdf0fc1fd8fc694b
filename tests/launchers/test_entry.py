"""The node's entry point, as a process. Its env ends the command before torch is imported."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stemloop.formats.yaml_config import read_yaml
from stemloop.launchers import bundle, entry, log_sync
from stemloop.launchers.build_spec import prepare_job

PROBE = """\
import json, os, signal, sys, time
import helper

def make(text="", wait=False):
    seen = {"text": text, "db": open("db.txt").read(), "world": os.environ.get("WORLD_SIZE")}
    signal.signal(signal.SIGTERM, lambda *_: os._exit(42))
    print("the key is", os.environ.get("JUDGE"))
    print(text)
    print("seen", json.dumps(seen), flush=True)
    time.sleep(600 * wait)
    os._exit(7)
"""


@pytest.fixture
def start(laptop, tmp_path):
    for name, text in {
        "probe.py": PROBE,
        "helper.py": "",
        "db.txt": "rows",
        "typer.py": "1/0",
    }.items():
        Path(name).write_text(text)

    def start(options, **variables):
        variables = {"JUDGE": "not-for-the-log"} | variables
        job = {"include": ["db.txt"], "secrets": {"JUDGE": "judge"}}
        spec = prepare_job(
            "job.yaml", options | {"env": "probe.py:make", "job": job}, False, tmp_path
        ).spec
        (tmp_path / "b.tar.gz").write_bytes(bundle.make_archive(spec.files))
        command = [sys.executable, *spec.command("b.tar.gz", "out")[1:]]
        pipe = {"stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, **pipe)

    return start


def test_the_command_gets_its_files_and_values_and_its_output_is_only_text(start):
    (frame,) = log_sync.encode_frames(log_sync.FileUpdate("config.yaml", "forged"))
    text = f'it\'s "${{{{ a }}}}" $HOME\n{frame}'
    process = start({"env_args": {"text": text}})
    log = process.communicate()[0]
    seen = json.loads(log.partition("seen ")[2])
    assert process.returncode == 7
    assert seen == {"text": log_sync.escape_marker(text), "db": "rows", "world": None}
    assert "the key is (hidden)" in log and log_sync.MARK not in log


def test_sigterm_reaches_the_command_which_runs_alone_if_it_starts_servers(start):
    options = {"env_args": {"wait": True}, "backend.engine": "vllm"}
    other = start(options, RANK="1", WORLD_SIZE="2")
    assert "the first rank runs" in other.communicate()[0] and other.returncode == 0
    with start(options, RANK="0", WORLD_SIZE="2") as process:
        seen = next(line for line in process.stdout if line.startswith("seen "))
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 42 and '"world": null' in seen


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, False),
        ({"PET_NNODES": "1", "PET_NPROC_PER_NODE": "1"}, False),
        ({"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1"}, True),
        ({"PET_NNODES": "1", "PET_NPROC_PER_NODE": "auto"}, True),
        ({"PET_NNODES": "2", "RANK": "0"}, False),
    ],
)
def test_torchrun_is_used_only_where_the_platform_expects_it(variables, wanted, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert entry._needs_torchrun() is wanted


def test_a_missing_bundle_or_secret_is_one_line(tmp_path, capsys, monkeypatch):
    assert entry.main(["sft", "--bundle", str(tmp_path / "gone"), "--out", str(tmp_path)]) == 2
    assert capsys.readouterr().err.startswith("error: can't unpack")
    monkeypatch.setenv("JUDGE", "")
    (tmp_path / "job.yaml").write_text("job: {secrets: [JUDGE]}")
    assert entry.main(["sft", "--bundle", str(tmp_path), "--out", str(tmp_path)]) == 2
    assert capsys.readouterr().err.startswith("error: job.secrets.JUDGE has no value")
    (tmp_path / "job.yaml").write_text("job: {format: 2}\nbackend: {newer_option: 1}")
    assert entry.main(["sft", "--bundle", str(tmp_path), "--out", str(tmp_path)]) == 2
    assert "newer Stemloop" in capsys.readouterr().err


def test_progress_is_reported_from_the_last_train_row(tmp_path, monkeypatch, capsys):
    reports = []
    monkeypatch.setattr(entry.progress, "report_progress", lambda *told: reports.append(told))
    (run := tmp_path / "sft").mkdir()
    (run / "config.yaml").write_text("steps: null\nepochs: 2\nbatch_size: 4\n")
    (run / "manifest.json").write_text('{"tasks": {"train": 9}}\n')
    rows = [
        {"step": 1, "phase": "train", "loss": 2, "grad_norm": None},
        {"step": 1, "phase": "eval"},
    ]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    entry._sync_run(log_sync.RunWatcher(tmp_path), entry._JobLog([]))
    assert reports == [(1, 5, {"loss": 2.0})] and capsys.readouterr().out.count(log_sync.MARK) == 3


@pytest.mark.parametrize(
    ("command", "values", "places"),
    [
        ("loop", {}, {"out": "", "registry": "registry"}),
        ("serve", {"record": "a.jsonl"}, {"checkpoints": "sessions", "record": "a.jsonl"}),
    ],
)
def test_a_restart_writes_below_out_and_finds_a_model_that_has_moved(
    command, values, places, tiny, tmp_path, monkeypatch
):
    (adapter := tmp_path / "out/sft/model/adapter_config.json").parent.mkdir(parents=True)
    adapter.write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "old mount")}))
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle/job.yaml").write_text(json.dumps(values))
    monkeypatch.setattr(
        entry, "_supervise", lambda _, folder, *rest: read_yaml(folder / "job.yaml")
    )
    given, _ = entry._run(command, tmp_path / "bundle", tmp_path / "out", tiny())
    assert given == {"model": tiny()} | {k: str(tmp_path / "out" / v) for k, v in places.items()}
    assert json.loads(adapter.read_text()) == {"base_model_name_or_path": tiny()}
