import gzip
import json
import subprocess
import sys

import pytest
from support import run_benchmark

import stemloop as sl
from stemloop.data.curate import format_rows as lines
from stemloop.data.curate import write_output as output
from stemloop.formats.sft_data import read_sft_data


def test_the_command_needs_no_torch_and_repeats_its_bytes(curated, tmp_path):
    log = tmp_path / "log.jsonl"
    sl.tasks(env="triage", count=60, traces=log, mistakes=0.3)
    first = curated(log, holdout=0.3)
    script = "import sys; sys.modules['torch'] = None; from stemloop.cli.main import main; main()"
    flags = f"curate {log} --out {tmp_path}/again --holdout 0.3 --json".split()
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", script, *flags])) == first.report
    )
    for name in output.FILES:
        assert (tmp_path / "again" / name).read_bytes() == (first.out / name).read_bytes()
    assert curated(log, holdout=0.6).report["sha256"] != first.report["sha256"]


def test_the_outputs_train_and_evaluate(curated, make, tiny, tmp_path):
    replies = [make.call({"order": "A"}), "No order is named."] * 4
    rows = [
        make.chat(make.prose(i, 3), reply, tools=make.tools, feedback=1)
        for i, reply in enumerate(replies)
    ]
    got = curated(rows, holdout=0.3)
    model = {"model": tiny(), "backend.device": "cpu"}
    run = sl.sft(**model, data=got.out / "train.jsonl", out=tmp_path / "sft", steps=1)
    assert run.metrics[-1]["loss"] > 0
    model |= {"env": "toolcall", "max_new_tokens": 2}
    summary = sl.evaluate(**model, data=got.out / "test_tasks.jsonl", out=tmp_path / "eval")
    assert summary["n"] == len(got.test)
    small = {"steps": 1, "prompts_per_step": 2, "group_size": 2}
    run = sl.grpo(**model, **small, data=got.out / "train_tasks.jsonl", out=tmp_path / "grpo")
    assert any(row["phase"] == "train" for row in run.metrics)


def test_sft_learns_the_same_from_any_shape_after_curation(curated, make, tmp_path):
    skipped = {"role": "assistant", "content": "Bad.", "weight": 0}
    rows = [
        {"prompt": "One?", "completion": "Uno."},
        {"instruction": "Two?", "input": "in Spanish", "output": "Dos.", "system": "Be brief."},
        {
            "conversations": [
                {"from": "human", "value": "Three?"},
                {"from": "gpt", "value": "Tres."},
            ]
        },
        {"prompt": "Four?", "response": "Cuatro.", "history": [["Zero?", "Cero."]]},
        make.chat("Five?", skipped, "Again?", "Cinco.", big=10**30),
        make.chat("Six?", "Seis.", "Seven?", "Siete.", trace_format=1, start=3),
    ]
    got = curated(rows, holdout=0)
    before, after = (
        [(c.messages, c.info) for c in read_sft_data(str(path), False)[0]]
        for path in (tmp_path / "traces.jsonl", got.out / "train.jsonl")
    )
    assert before == after and len(after) == 6
    assert got.tasks[0]["reference"]["content"] == "Uno." and "completion" not in got.tasks[0]


def test_files_as_people_save_them(curated, make, tmp_path):
    rows = [make.chat("Où?", "Là."), make.chat("Why?", "So.")]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    forms = {
        "a.jsonl": text.encode("utf-16"),
        "b.jsonl.gz": gzip.compress(text.encode("utf-8-sig")),
        "c.json": json.dumps(rows, indent=2).encode(),
        "d.csv": "Prompt;Completion\nOù?;Là.\nWhy?;So.\n".encode(),
    }
    version = curated(rows).report["sha256"]
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        assert curated(tmp_path / name).report["sha256"] == version, name


def test_an_unreadable_row_costs_only_itself(curated, make):
    good = make.chat("Why?", "So.", id="same")
    bad = ['{"messages": [', {"a": 1}, good | {"tools": 3}, good | {"trace_format": 2}, "[1]"]
    got = curated([good, *bad, make.chat("How?", "Thus.", id="same")], holdout=0)
    assert [row["id"] for row in got.kept] == ["same", "same-2"]
    assert [(row["reason"], row["where"][-6:]) for row in got.dropped] == [
        ("unreadable", f"line {n}") for n in range(2, 7)
    ]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "has no rows"),
        (["nonsense", {"a": 1}], {}, "no row can be read.*line 1"),
        ([{"resourceSpans": []}], {}, "stemloop ingest"),
        ([{"prompt": "a"}], {"exclude": "nowhere.jsonl"}, "can't read nowhere"),
        ([{"prompt": "a"}], {"judge": {"model": "m"}}, "rubric"),
        ([{"prompt": "a"}], {"data": "tasks.jsonl"}, "env is required"),
    ],
)
def test_bad_input_writes_nothing(curated, tmp_path, rows, options, message):
    with pytest.raises(sl.InputError, match=message):
        curated(rows, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["traces.jsonl"]


def test_only_an_earlier_curation_is_replaced_and_only_whole(curated, make, monkeypatch):
    rows = [make.chat("Why?", "So.")]
    out = curated(rows).out
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(sl.InputError, match="an input"):
        curated(out / "train.jsonl")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(lines, "curated_row", lambda chat: 1 / 0)
        curated([make.chat("How?", "Thus.")])
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    (out / "report.json").rename(out / "notes.txt")
    with pytest.raises(sl.InputError, match="curate did not write"):
        curated(rows)
    (out / "report.json").write_bytes(before["report.json"])
    with pytest.raises(sl.InputError, match=r"holds notes\.txt"):
        curated(rows)


@pytest.mark.parametrize("name", ["test_tasks", "dropped"])
def test_a_folder_that_the_user_changed_is_not_replaced(curated, make, name):
    rows = [make.chat("Why?", "So.")]
    file = curated(rows).out / f"{name}.jsonl"
    file.write_text(mine := '{"id": "mine", "prompt": "How?"}\n')
    with pytest.raises(sl.InputError, match="was changed after curate wrote it"):
        curated(rows)
    assert file.read_text() == mine
    file.write_text("")
    assert curated(rows).report["kept"] == 1


def test_a_folder_from_before_there_were_pairs_is_replaced_unless_it_has_the_users(curated, make):
    rows = [make.chat("Why?", "So.")]
    got = curated(rows)
    del got.report["preferences_sha256"]
    (got.out / "report.json").write_text(json.dumps(got.report))
    (got.out / "test_preferences.jsonl").unlink()
    with pytest.raises(sl.InputError, match=r"holds train_preferences\.jsonl"):
        curated(rows)
    (got.out / "train_preferences.jsonl").unlink()
    assert curated(rows).report["kept"] == 1


@pytest.mark.slow
def test_the_benchmark_curates_the_same_from_both_formats(tmp_path):
    reasons = []
    for form in ("chat", "otlp"):
        flags = f"--counts 400 --format {form} --json {tmp_path}/out.json".split()
        run_benchmark("data.traces", *flags)
        (result,) = json.loads((tmp_path / "out.json").read_text())
        reasons.append(result["curate"]["result"]["reasons"])
    assert reasons[0] == reasons[1] and {"near_duplicate", "feedback"} <= reasons[0].keys()
