"""From a run folder, through a log, to a copy on the laptop."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
from support import read_jsonl, write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.launchers import launch as launching
from stemloop.launchers import local_copy, log_sync, transfer
from stemloop.launchers.job_records import JobRecord
from stemloop.launchers.spec import Handle, JobStatus
from stemloop.ui.readers.run_status import read_status


def lines_of(watcher):
    return [line for _, lines in watcher.poll() for line in lines]


def updates(lines):
    return list(filter(None, map(log_sync.FrameReader().read, lines)))


class Platform:
    """A cluster whose job has written the folder `out`."""

    handle_type = Handle
    starts_ray = False

    def __init__(self, out):
        self.out, self.state, self.meanwhile = out, "running", lambda: None

    def submit(self, spec):
        return Handle()

    def status(self, handle):
        return JobStatus(self.state)

    def logs(self, handle, follow):
        yield "hello \x1b[2J"
        yield from lines_of(log_sync.RunWatcher(self.out))
        self.meanwhile()
        self.state = "succeeded" if follow and self.state == "running" else self.state

    def stop(self, handle):
        self.state = "stopped"

    def fetch(self, handle, folder):
        shutil.copytree(self.out, folder, dirs_exist_ok=True)


@pytest.fixture
def platform(job, laptop, tiny, tmp_path, monkeypatch):
    mounted = shutil.copytree(tiny(), tmp_path / "mounted")
    made = Platform(sl.grpo(**job | {"model": mounted}).path)
    shutil.rmtree(mounted)
    monkeypatch.setattr(launching, "load_platform", lambda *_: made)
    sl.launch("kubeflow", config="job.yaml", model=tiny(), name="first", out="copy")
    return made


def cli(line):
    return CliRunner().invoke(app, line.split())


def test_a_run_is_mirrored_while_it_goes_on_and_fetched_whole_at_its_end(platform, tiny):
    seen = []
    platform.meanwhile = lambda: seen.append(read_status(Path("copy")))
    assert sl.job("first").follow().state == "succeeded"
    assert (seen[0].state, seen[0].metrics) == ("running", sl.Run(platform.out).metrics)
    assert sl.Run("copy").config == sl.Run(platform.out).config
    name = "rollouts/train-000002.jsonl"
    whole = read_jsonl(platform.out / name)
    assert read_jsonl(f"copy/{name}") == [row | {"turns": []} for row in whole]

    Path("copy/notes.txt").write_text("mine")
    run = sl.job("first").fetch()
    assert read_jsonl(run.path / name) == whole and Path("copy/notes.txt").exists()
    assert read_status(run.path).state == "finished"
    options = {"env": "reward.py:noise", "data": "train.jsonl", "max_new_tokens": 2, "limit": 1}
    assert sl.evaluate(model=run.path, out="eval", **options)["n"] == 1

    Path("copy/checkpoints/step-000009").mkdir()  # as if training had gone on here
    for folder in ("copy", platform.out):
        with pytest.raises(sl.InputError, match="something other than a copy"):
            sl.job("first").fetch(folder)


@pytest.mark.parametrize("first_release", [False, True])
def test_a_fetch_replaces_only_what_a_fetch_wrote(platform, first_release):
    platform.state = "succeeded"
    copy, weights = sl.job("first").fetch().path, "model/adapter_model.safetensors"
    if first_release:
        marker = json.loads((copy / ".job.json").read_text())
        old = {key: marker[key] for key in ("format", "job", "checkpoints")}
        (copy / ".job.json").write_text(json.dumps(old))
    (copy / "model/mine.gguf").write_text("mine")
    (platform.out / weights).write_text("trained on")
    (last := max(platform.out.glob("checkpoints/*"))).rename(last.with_name("step-000007"))
    sl.job("first").fetch()
    assert [(copy / n).read_text() for n in (weights, "model/mine.gguf")] == ["trained on", "mine"]
    assert not (copy / "checkpoints" / last.name).exists()

    (platform.out / "notes.txt").write_text("the job's")
    for name in (weights, "notes.txt"):
        (copy / name).write_text("mine")
        with pytest.raises(sl.InputError, match=f"{name} was written or changed here"):
            sl.job("first").fetch()
        assert (copy / name).read_text() == "mine"
        (copy / name).unlink()
    assert (sl.job("first").fetch().path / "model/mine.gguf").exists()

    sl.launch("ray", config="job.yaml", name="first", out="copy")  # a new run, elsewhere
    with pytest.raises(sl.InputError, match="other than a copy of the job first on ray"):
        sl.job("first").fetch()


def test_a_copy_is_no_more_readable_than_the_data_that_was_shipped(platform):
    Path("train.jsonl").chmod(0o600)
    job = sl.launch("kubeflow", config="job.yaml", name="second", out="private")
    for platform.state in ("running", "succeeded"):
        copy = job.fetch().path
        assert sl.Run(copy).metrics
        assert not any(path.stat().st_mode & 0o077 for path in [copy, *copy.rglob("*")])


def test_a_servers_record_arrives_private(tmp_path):
    job = JobRecord("first", "ray", "serve", "", "", None, {})
    with local_copy.open_local_copy(job, folder := tmp_path / "copy") as copy:
        copy.replace(lambda into: (into / "record.jsonl").write_text("{}\n"))
    assert (folder / "record.jsonl").stat().st_mode & 0o777 == 0o600


def test_the_commands(platform):
    assert cli("jobs").stdout.split()[:3] == ["first", "kubeflow", "grpo"]
    assert cli("jobs logs first").stdout == "hello \\x1b[2J\n"
    assert json.loads(cli("jobs logs first --json").stdout)["lines"] == ["hello \x1b[2J"]
    assert json.loads(cli("jobs fetch first --out early --json").stdout)["state"] == "running"
    assert sl.Run("early").metrics and not sl.Run("early").model.exists()
    assert "still running on kubeflow" in cli("launch ray --config job.yaml --name first").stderr
    platform.meanwhile = lambda: signal.default_int_handler(signal.SIGINT, None)
    left, platform.meanwhile = cli("jobs logs first -f"), lambda: None
    assert (left.exit_code, platform.state) == (130, "running") and "not stopped" in left.stderr
    assert cli("jobs stop first").stdout == "first on kubeflow: stopped\n"
    lines = ("status first", "status first -f", "logs first -f", "fetch first -f")
    assert [cli(f"jobs {line}").exit_code for line in lines] == [0, 1, 1, 1]
    assert sl.Run("copy").model.exists()

    file = Path(os.environ["STEMLOOP_JOBS"], "first.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    assert "newer Stemloop" in cli("jobs status first").stderr


def test_a_log_is_printed_on_a_terminal_that_lacks_its_characters(laptop, monkeypatch):
    monkeypatch.setattr(launching, "load_platform", lambda *_: Platform(None))
    monkeypatch.setattr(Platform, "logs", lambda *_: iter(["reward → 1"]))
    sl.launch("kubeflow", config="job.yaml", name="first")
    printed = CliRunner(charset="latin-1").invoke(app, ["jobs", "logs", "first"])
    assert (printed.exit_code, printed.stdout) == (0, "reward ? 1\n")


def test_only_new_whole_rows_are_sent_until_a_resume_rewrites_the_file(tmp_path):
    watcher, file = log_sync.RunWatcher(tmp_path), tmp_path / "metrics.jsonl"
    sent = []
    for text in ("1\n2", "1\n2\n3\n", "1\n2\n3\n", "1\n"):
        file.write_text(text)
        sent += [(update.text, update.append) for update in updates(lines_of(watcher))]
    assert sent == [("1\n", False), ("2\n3\n", True), ("1\n", False)]
    watcher.sent = log_sync.RESEND_BYTES + 1
    assert updates(lines_of(watcher)) == [log_sync.FileUpdate("metrics.jsonl", "1\n")]


def test_a_rotated_log_repeats_no_row(tmp_path):
    job = JobRecord("first", "ray", "grpo", "", "", None, {})
    for texts, whole in ((["1\n", "2\n3\n"], "1\n"), (["3\n4\n", "5\n"], None)):
        with local_copy.open_local_copy(job, tmp_path) as copy:
            for text in texts:
                copy.apply(log_sync.FileUpdate("metrics.jsonl", text, append=text != whole))
    assert (tmp_path / "metrics.jsonl").read_text() == "1\n2\n3\n4\n5\n"


def test_a_secret_in_a_rollout_stays_out_of_the_log(tmp_path):
    (tmp_path / "rollouts").mkdir()
    write_jsonl(tmp_path / "rollouts/train-000001.jsonl", [{"error": 'bad key pass"word-é'}])
    [update] = updates(lines_of(log_sync.RunWatcher(tmp_path, secrets=['pass"word-é'])))
    assert json.loads(update.text)["error"] == "bad key (hidden)"


def test_a_local_run_in_the_way_is_named_before_the_job_starts(laptop, monkeypatch, caplog):
    monkeypatch.setattr(launching, "load_platform", lambda *_: Platform(None))
    Path("runs/First_try/checkpoints").mkdir(parents=True)
    refused = cli("launch ray --config job.yaml --follow")
    assert refused.exit_code == 2 and not os.listdir(os.environ["STEMLOOP_JOBS"])
    warned = cli("launch ray --config job.yaml")
    assert warned.exit_code == 0 and "jobs fetch first-try --out" in caplog.text


def test_rollouts_are_cut_to_whole_groups_and_wait_for_room_in_the_log(tmp_path, monkeypatch):
    (folder := tmp_path / "grpo/rollouts").mkdir(parents=True)
    rng, now = random.Random(0), [0]
    for step in range(1, 5):
        rows = [{"group_id": i // 4, "text": rng.randbytes(50_000).hex()} for i in range(16)]
        write_jsonl(folder / f"train-{step:06}.jsonl", rows)
    monkeypatch.setattr(log_sync, "monotonic", lambda: now[0])
    watcher = log_sync.RunWatcher(tmp_path)
    lines = lines_of(watcher)
    assert max(map(len, lines)) < 2**14
    got = [(update.name[-7], update.text.count("\n")) for update in updates(lines)]
    assert got == [("4", 8), ("3", 8)] and not lines_of(watcher)
    now[0] += 300
    assert [update.name[-7] for update in updates(lines_of(watcher))] == ["2"]
    assert [update.name[-7] for update in updates(lines[:3] + lines[4:])] == ["3"]


@pytest.mark.parametrize(
    "name", ["../config.yaml", "/config.yaml", "reward.py", "config.yaml\n", "model/state.json", 3]
)
def test_a_frame_can_name_only_a_runs_own_files(name):
    assert updates(log_sync.encode_frames(log_sync.FileUpdate(name, "x"))) == []


def test_a_damaged_frame_is_dropped_and_a_platforms_prefix_is_not():
    (frame,) = log_sync.encode_frames(good := log_sync.FileUpdate("config.yaml", "a: 1\n"))
    assert updates([frame[:-9], f"{log_sync.MARK} 1/1 AAAA", f"12:00:01 {frame}\r"]) == [good]


def test_a_folder_travels_through_a_log_whole_or_not_at_all(tmp_path, capsys):
    (tmp_path / "run/model").mkdir(parents=True)
    (tmp_path / "run/model/weights").write_bytes(content := os.urandom(3 * transfer.CHUNK))
    (tmp_path / "run/.lock").touch()
    transfer.send(tmp_path / "run")
    lines = ["a line of Ray's", *capsys.readouterr().out.splitlines()]
    (into := tmp_path / "into").mkdir()
    for damaged in (lines[:-1], lines[:2] + lines[3:]):
        with pytest.raises(sl.StemloopError, match="damaged"):
            transfer.receive(damaged, into)
    assert os.listdir(into) == []
    transfer.receive(lines, into)
    assert os.listdir(into) == ["model"] and (into / "model/weights").read_bytes() == content
    transfer.send(tmp_path / "gone")
    with pytest.raises(sl.StemloopError, match=r"there is no .*gone"):
        transfer.receive(capsys.readouterr().out.splitlines(), into)
