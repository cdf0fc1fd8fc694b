"""Every command that writes a file keeps to the same rules."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support import read_jsonl, write_jsonl

import stemloop as sl
from stemloop.runs import outputs
from stemloop.utils import files

WORDS = ["apple", "boat", "cloud", "drum", "eagle", "frost"]
CHATS = [
    {"id": w, "messages": [{"role": "user", "content": w}, {"role": "assistant", "content": w * 2}]}
    for w in WORDS
]


def long(task, trace):
    return float(len(trace.reply) > 9)


GRADED = {"env": long, "data": "in/traces.jsonl"}
FILES = {
    "ingest": lambda out: sl.ingest("in", out=out),
    "score": lambda out: sl.score("in/traces.jsonl", out=out, **GRADED),
    "audit": lambda out: sl.audit(out=out, **GRADED),
    "tasks": lambda out: sl.tasks(out=out, **GRADED),
    "gate": lambda out: sl.gate(candidate="in", baseline="in", out=out),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    write_jsonl("in/traces.jsonl", [c | {"task_id": c["id"], "reward": 1} for c in CHATS])
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*paths):
    below = [file for path in map(Path, paths) for file in [path, *path.rglob("*")]]
    return {stat.S_IMODE(file.stat().st_mode) for file in below if file.is_file()}


@pytest.fixture(params=FILES)
def command(request):
    return FILES[request.param]


def test_an_input_is_never_replaced(command):
    before = Path("in/traces.jsonl").read_bytes()
    os.link("in/traces.jsonl", "link.jsonl")
    for out in ("in/traces.jsonl", "link.jsonl"):
        with pytest.raises(sl.InputError):
            command(out)
    assert Path("in/traces.jsonl").read_bytes() == before


def test_a_raw_log_in_a_folder_of_sources_is_not_taken_for_the_output():
    raw = write_jsonl("in/today.jsonl", CHATS[:2])
    with pytest.raises(sl.InputError, match="is not an earlier output"):
        sl.ingest("in", out=raw)
    assert read_jsonl(raw) == CHATS[:2]
    assert sl.ingest("in", out="in/all.jsonl") == sl.ingest("in", out="in/all.jsonl")


@pytest.mark.parametrize("content", ["my notes\n", '{"id": 1, "messages": []}\n', "[1]\n"])
def test_a_file_from_elsewhere_is_never_replaced(command, content):
    Path("mine.jsonl").write_text(content)
    with pytest.raises(sl.InputError, match="is not an earlier output"):
        command("mine.jsonl")
    assert Path("mine.jsonl").read_text() == content
    assert sorted(os.listdir()) == ["in", "mine.jsonl"]


@pytest.mark.parametrize("name", FILES)
def test_a_command_replaces_its_own_output_and_no_other_commands(name):
    FILES[name]("out.jsonl")
    FILES[name]("out.jsonl")
    for other in FILES.keys() - {name}:
        with pytest.raises(sl.InputError, match="is not an earlier output"):
            FILES[other]("out.jsonl")


def test_score_keeps_off_an_evaluation_and_a_recording(tiny):
    sl.evaluate(model=tiny(), out="paid", max_new_tokens=2, **GRADED)
    recorded = [{"trace_format": 1, "reward": None, "scores": {}, "passed": False, "meta": {}}]
    write_jsonl("recorded.jsonl", [row | {"messages": []} for row in recorded])
    for out in ("paid/traces.jsonl", "recorded.jsonl"):
        for name in ("score", "ingest"):
            with pytest.raises(sl.InputError, match="is not an earlier output"):
                FILES[name](out)
    for _ in range(2):
        sl.score("paid/traces.jsonl", out="scored.jsonl", **GRADED)


def test_a_file_by_the_name_of_the_rows_set_aside_is_kept():
    Path("out.set-aside.jsonl").write_text("mine\n")
    with pytest.raises(sl.InputError, match="set-aside"):
        sl.ingest("in", out="out.jsonl")


def test_a_second_writer_is_refused(command):
    with outputs.claim(Path("out.jsonl"), [], bool), pytest.raises(sl.InputError, match="in use"):
        command("out.jsonl")
    command("out.jsonl")
    assert sorted(os.listdir()) == ["in", "out.jsonl"]


def test_a_second_process_is_refused_while_the_first_reads():
    line = [sys.executable, "-m", "stemloop", "ingest", "-", "--out", "out.jsonl"]
    with subprocess.Popen(line, stdin=subprocess.PIPE) as first:
        first.stdin.write(b"".join(json.dumps(row).encode() + b"\n" for row in CHATS) * 2000)
        first.stdin.flush()  # more than a pipe holds, so it has begun to read
        with pytest.raises(sl.InputError, match="in use by another process"):
            sl.ingest("in", out="out.jsonl")
    assert first.returncode == 0 and len(read_jsonl("out.jsonl")) == 2000 * len(CHATS)
    assert modes("out.jsonl") == {0o600}  # a pipe may carry anything


def test_a_second_curate_is_refused():
    with (
        outputs.claim(Path("data"), [], bool, folder=True),
        pytest.raises(sl.InputError, match="in use"),
    ):
        sl.curate("in/traces.jsonl", out="data")


def test_writers_that_hold_no_lock_do_not_mix_their_lines():
    def interrupted():
        yield "first\n"
        files.write_text(Path("shared"), ["second\n"])
        yield "first\n"

    files.write_text(Path("shared"), interrupted())
    assert Path("shared").read_text() == "first\nfirst\n"


def test_what_a_killed_writer_left_is_removed():
    Path(".out.jsonl.0123abcd.partial").touch()
    Path(".out.jsonl.2.0123abcd.partial").touch()  # that of another output
    sl.ingest("in", out="out.jsonl")
    assert sorted(os.listdir()) == [".out.jsonl.2.0123abcd.partial", "in", "out.jsonl"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_file_is_as_readable_as_its_input(command, mode):
    os.chmod("in/traces.jsonl", mode)
    command("out.jsonl")
    assert modes("out.jsonl") == {mode}


def test_a_private_folder_counts_unless_the_output_is_in_it_too():
    os.chmod("in", 0o700)
    for out, mode in {"out.jsonl": 0o600, "in/out.jsonl": 0o644}.items():
        sl.ingest("in/traces.jsonl", out=out)
        assert modes(out) == {mode}


def test_an_output_that_was_made_private_stays_so():
    sl.ingest("in", out="out.jsonl")
    os.chmod("out.jsonl", 0o600)
    sl.ingest("in", out="out.jsonl")
    assert modes("out.jsonl") == {0o600}


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_all_that_is_made_from_a_recording_is_as_readable_as_it(tiny, mode):
    os.chmod(write_jsonl("in/traces.jsonl", CHATS), mode)
    sl.curate("in/traces.jsonl", out="data")
    sl.sft(model=tiny(), data="data/train.jsonl", out="run", steps=1)
    sl.evaluate(model="run", out="eval", max_new_tokens=2, **GRADED)
    sl.export(model="run", out="merged")
    sl.promote(model="run", name="shop", force=True, registry="registry")
    adapter = next(Path("registry").glob("files/*/adapter_config.json")).parent
    assert modes("data", "run", "eval", "merged", adapter) == {mode}
