import json

import pytest
from support import read_jsonl, write_jsonl

import stemloop as sl
from stemloop.envs.loading import read_tasks
from stemloop.envs.triage import Triage


@pytest.fixture
def triage(tmp_path):
    made = sl.tasks(env="triage", split="test", count=4, seed=1, out=tmp_path / "tasks.jsonl")
    return made, {"env": "triage", "data": tmp_path / "tasks.jsonl", "out": tmp_path / "out.jsonl"}


def test_written_tasks_read_back_whole(triage):
    made, options = triage
    assert read_tasks(Triage(), str(options["data"])) == made


def test_saved_replies_keep_their_order_and_fields(triage, tmp_path):
    made, options = triage
    right = [task.info["expected_calls"][0] for task in made]
    wrong = {"function": {"name": right[0]["name"], "arguments": '{"order": 1}'}}
    rows = [
        {
            "task_id": made[3].id,
            "reply": f"<tool_call>{json.dumps(right[3])}</tool_call>",
            "by": "x",
        },
        {"task_id": made[0].id, "messages": [{"role": "assistant", "tool_calls": [wrong]}]},
        {"task_id": made[1].id, "completion": json.dumps(right[1])},
        {"task_id": made[1].id, "reply": ""},
    ]
    summary = sl.score(write_jsonl(tmp_path / "replies.jsonl", rows), **options)
    scored = read_jsonl(options["out"])
    assert [(r.pop("reward"), r.pop("passed")) for r in scored] == [
        (1, 1),
        (0.5, 0),
        (1, 1),
        (0, 0),
    ]
    assert [r.pop("scores")["name_match"] for r in scored] == [1, 1, 1, 0]
    assert scored == rows and (summary["n"], summary["pass_rate"]) == (4, 0.5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task_id": "9", "reply": "x"}, "no task '9'"),
        ({"reply": "x"}, "no task_id"),
        ({"task_id": "test-0"}, "no reply"),
        (
            {"task_id": "test-0", "messages": [{"role": "user", "content": "x"}]},
            "assistant's reply",
        ),
        ({"task_id": "test-0", "reply": "x", "trace_format": 2}, "newer Stemloop"),
    ],
)
def test_a_bad_row_writes_nothing(triage, tmp_path, row, message):
    _, options = triage
    with pytest.raises(sl.InputError, match=f"replies.jsonl, line 1: .*{message}"):
        sl.score(write_jsonl(tmp_path / "replies.jsonl", [row]), **options)
    assert not options["out"].exists()


def test_an_evaluation_scores_the_same_again(job, tmp_path):
    shared = {"env": job["env"], "data": job["data"]}
    summary = sl.evaluate(
        model=job["model"], out=tmp_path / "e", limit=5, max_new_tokens=4, **shared
    )
    assert summary == json.loads((tmp_path / "e/summary.json").read_text()) and summary["n"] == 5
    sl.score(tmp_path / "e/traces.jsonl", out=tmp_path / "again.jsonl", **shared)
    assert read_jsonl(tmp_path / "again.jsonl") == read_jsonl(tmp_path / "e/traces.jsonl")


def test_replies_without_ids_pair_with_tasks_by_position(tmp_path):
    rows = [
        {"id": i, "question": "?", "choices": list("xyz"), "answer": k}
        for i, k in enumerate("ABC", 1)
    ]
    replies = write_jsonl(tmp_path / "r.jsonl", [{"reply": text} for text in ("", "B", "C")])
    data = write_jsonl(tmp_path / "q.jsonl", rows)
    sl.score(replies, env="mcq", data=data, out=tmp_path / "out.jsonl")
    assert [row["passed"] for row in read_jsonl(tmp_path / "out.jsonl")] == [False, True, True]


def test_an_evaluation_replaces_no_one_elses_files(job, tmp_path):
    (tmp_path / "summary.json").write_text("{}")
    with pytest.raises(sl.InputError, match="not an evaluation"):
        sl.evaluate(model=job["model"], env=job["env"], data=job["data"], out=tmp_path)
