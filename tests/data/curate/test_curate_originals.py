"""The real values that tools look up are kept apart from the data."""

import json
import shutil

import pytest

import stemloop as sl
from stemloop.envs.env import Env
from stemloop.formats.originals import attach_originals, to_originals, to_surrogates
from stemloop.formats.readers import read_rows

PEOPLE = {"Ann.Lee@acme.com": "+1 (415) 555-0132", "bo@mail.test": "+1 (212) 555-0147"}


@pytest.fixture
def got(curated, make):
    rows = [
        make.chat(f"I am {mail}, {phone}", make.call({"order": mail}), tools=make.tools, id=str(n))
        for n, (mail, phone) in enumerate(PEOPLE.items())
    ]
    rows[1]["messages"] += [make.result("cy@mail.test"), {"role": "assistant", "content": "Ok."}]
    return curated([*rows, make.chat("No tools for di@mail.test", "Ok.", id="2")], holdout=0)


def tasks_in(file, required=True):
    return attach_originals(Env().tasks_from_rows(read_rows(str(file))), str(file), required)


def test_originals_are_private_and_outside_the_folder(got):
    file = got.out.with_name("out.originals")
    assert got.report["originals"] == 2 and file.stat().st_mode & 0o077 == 0
    assert "di@" not in file.read_text()  # no tool needs it
    shared = "".join(own.read_text() for own in got.out.iterdir())
    assert not any(mail in shared or phone in shared for mail, phone in PEOPLE.items())


def test_values_are_translated_both_ways_in_any_spelling(got):
    task = tasks_in(got.out / "train_tasks.jsonl")[0]
    prompt = task.messages[0]["content"]
    assert (
        to_originals(task, task).messages[0]["content"]
        == "I am Ann.Lee@acme.com, +1 (415) 555-0132"
    )
    assert to_surrogates(to_originals(prompt, task), task) == prompt and "acme" not in repr(task)
    mail, phone = prompt.removeprefix("I am ").split(", ")
    digits = "".join(filter(str.isdigit, phone))
    call = {"to": [mail.lower()], "e164": f"+{digits}", "local": int(digits[1:]), "n": 7}
    wanted = {"to": ["ann.lee@acme.com"], "e164": "+14155550132", "local": 4155550132, "n": 7}
    assert to_originals(call, task) == wanted
    assert json.loads(to_surrogates(json.dumps(wanted), task)) == call


def test_a_value_that_only_a_tool_gave_is_hidden_when_it_gives_it_again(got):
    task = tasks_in(got.out / "train_tasks.jsonl")[1]
    (row,) = (row for row in got.kept if row["id"] == task.id)
    assert to_surrogates("cy@mail.test", task) == row["messages"][2]["content"] != "cy@mail.test"


@pytest.mark.parametrize("name", ["train.jsonl", "train_tasks.jsonl", "ingested"])
def test_curating_curated_rows_keeps_the_link_or_is_refused(got, tmp_path, name):
    copy = tmp_path / "copy.jsonl"
    if name == "ingested":
        sl.ingest(got.out / "train.jsonl", out=copy)
    else:
        shutil.copy(got.out / name, copy)
    with pytest.raises(sl.InputError, match=r"line 1 holds stand-ins.*copy.jsonl.originals"):
        sl.curate(copy, out=tmp_path / "again")
    sl.curate(copy, out=tmp_path / "again", originals=False)
    assert "originals_key" not in (tmp_path / "again/train_tasks.jsonl").read_text()

    shutil.copy(tmp_path / "out.originals", tmp_path / "copy.jsonl.originals")
    for source in (copy, got.out / "train.jsonl"):
        sl.curate(source, out=tmp_path / "again", holdout=0)
        tasks = tasks_in(tmp_path / "again/train_tasks.jsonl")[:2]
        prompts = [to_originals(task, task).messages[0]["content"] for task in tasks]
        assert prompts == [f"I am {mail}, {phone}" for mail, phone in PEOPLE.items()]


def test_a_task_without_its_originals_is_refused_if_it_has_tools(got, tmp_path):
    (tmp_path / "fixed").mkdir()
    copy = shutil.copy(got.out / "train_tasks.jsonl", tmp_path / "fixed/tasks.jsonl")
    assert len(tasks_in(copy, required=False)) == 4
    with pytest.raises(sl.InputError, match=r"Copy the .originals file .*tasks.jsonl.originals"):
        tasks_in(copy)
    shutil.copy(tmp_path / "out.originals", tmp_path / "fixed/tasks.jsonl.originals")
    task = tasks_in(copy)[1]
    assert "bo@mail.test" in to_originals(task.messages[0]["content"], task)


def test_they_can_be_left_out_and_replace_no_other_file(got, curated, tmp_path):
    again = curated(tmp_path / "traces.jsonl", originals=False)
    assert not (tmp_path / "out.originals").exists() and "originals_key" not in again.text
    (tmp_path / "out.originals").write_text("my notes")
    with pytest.raises(sl.InputError, match="was not written by curate"):
        curated(tmp_path / "traces.jsonl")
    assert (tmp_path / "out.originals").read_text() == "my notes"
