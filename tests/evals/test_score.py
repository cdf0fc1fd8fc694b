import json

import pytest
from support import read_jsonl, write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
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
            {"task_id": "test-0", "messages": [{"role": "user", "content": ""}]},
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


SUMS = [{"prompt": f"What is 1 + {n}", "answer": str(1 + n)} for n in (1, 12, 3)]


def chat(prompt, reply):
    return {
        "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    }


@pytest.fixture
def sums(tmp_path):
    def exact(task, trace):
        return trace.reply == task.info["answer"]

    def score(rows, tasks=SUMS, env=exact):
        data = write_jsonl(tmp_path / "q.jsonl", tasks)
        replies = write_jsonl(tmp_path / "r.jsonl", rows) if rows else data
        return sl.score(replies, env=env, data=data, out=tmp_path / "out.jsonl")

    return score


@pytest.mark.parametrize(
    "rows",
    [
        [chat(row["prompt"], row["answer"]) for row in SUMS[::-1]],
        [{"prompt": row["prompt"], "reply": row["answer"]} for row in SUMS[::-1]],
        [chat(row["prompt"], row["answer"]) | {"id": i} for i, row in enumerate(SUMS[::-1])],
        [chat("What  is 1+12\n", "13") | {"id": "chatcmpl-7"}] * 2,
        [chat(f"Q: {row['prompt']}? A:", row["answer"]) for row in SUMS],
    ],
)
def test_replies_without_a_task_id_pair_by_their_prompt(sums, rows):
    assert sums(rows)["pass_rate"] == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([chat("What is 1 + 13", "2")] * 3, "line 1: no task_id, and no task in .* has its prompt"),
        ([chat(f"Q: {r['prompt']}", r["answer"]) for r in SUMS[::-1]], "line 1: .* has its prompt"),
        ([chat("What is 1 + 12", "2") | {"task_id": 0}], "line 1: its prompt is not that of task"),
        ([{"prompt": "Other?", "reply": "2", "task_id": 0}], "its prompt is not that of task"),
        ([{"reply": "4"}, {"reply": "13"}, {"reply": "2", "task_id": 0}], "line 1: .*in order"),
        ([{"reply": "4", "answer": "4"}], "no task_id or prompt"),
    ],
)
def test_a_pairing_in_doubt_is_refused(sums, rows, message):
    with pytest.raises(sl.InputError, match=message):
        sums(rows)


def test_a_prompt_that_two_tasks_share_names_neither(sums):
    assert sums([chat("What is 1 + 1", "2")], [*SUMS, SUMS[0]])["pass_rate"] == 1  # mere copies
    tasks = [{"prompt": "Guess.", "answer": x, "reply": x, "seed": int(x)} for x in "12"]
    with pytest.raises(sl.InputError, match=r"tasks '0' and '1' in .* both have its prompt"):
        sums([chat("Guess.", x) for x in "21"], tasks)
    assert sums([chat("Guess.", x) | {"seed": int(x)} for x in "21"], tasks)["pass_rate"] == 1
    assert sums(None, [task | {"seed": 0} for task in tasks])["pass_rate"] == 1  # its own data


def test_a_withheld_reply_is_masked_and_a_crash_is_not(sums, tmp_path):
    rows = [{"reply": "2"}, {"reply": "", "finish_reason": "content_filter"}, {"reply": "four"}]
    summary = sums(rows, env=lambda task, trace: int(trace.reply) == int(task.info["answer"]))
    assert (summary["reward"], summary["errors"], summary["failed"]) == (0.5, 1 / 3, 1 / 3)
    scored = read_jsonl(tmp_path / "out.jsonl")
    assert [row["reward"] for row in scored] == [1, None, 0] and "error" not in scored[2]
    assert "content_filter" in scored[1]["error"] and "ValueError" in scored[2]["failure"]
    assert sums(scored)["failed"] == 0 and "failure" not in read_jsonl(tmp_path / "out.jsonl")[2]


def test_an_evaluation_replaces_no_one_elses_files(job, tmp_path):
    (tmp_path / "summary.json").write_text("{}")
    with pytest.raises(sl.InputError, match="not an earlier output"):
        sl.evaluate(model=job["model"], env=job["env"], data=job["data"], out=tmp_path)


class Tally:
    """Its score is in its state, which no stored trace holds."""

    def __init__(self, slack=0):
        self.slack, self.total = slack, 0

    def reset(self, task):
        self.goal = task.info["goal"]

    def add(self, n: int) -> int:
        """Add to the total."""
        self.total += n
        return self.total

    def score(self, trace):
        hit = abs(self.total - self.goal) <= self.slack
        return {"reward": hit, "total": self.total, "calls": len(trace.tool_calls)}

    tools = (add,)


SHOT = [{"role": "user", "content": "Reach 0."}, {"role": "assistant", "content": "Done."}]
ASKED = [*SHOT, {"role": "user", "content": "Reach 5."}]
DONE = {"role": "assistant", "content": "Done."}


def adding(n):
    call = {"function": {"name": "add", "arguments": json.dumps({"n": n})}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "?"}]


@pytest.fixture
def tally(tmp_path):
    tasks = [{"messages": ASKED, "goal": goal, "case_id": f"c{goal}"} for goal in (9, 5)]
    options = {"data": write_jsonl(tmp_path / "q.jsonl", tasks), "out": tmp_path / "out.jsonl"}

    def score(rows, env=Tally, **more):
        rows = [{"case_id": "c5"} | row for row in rows]
        summary = sl.score(write_jsonl(tmp_path / "r.jsonl", rows), env=env, **options, **more)
        return summary, read_jsonl(options["out"])

    return score


def test_other_peoples_episodes_are_replayed_from_the_end_of_the_prompt(tally):
    written = '<tool_call>{"name": "add", "arguments": {"n": 2}}</tool_call>'
    as_text = [{"role": "assistant", "content": written}, {"role": "tool", "content": "2"}]
    summary, rows = tally(
        [
            {"messages": [{"role": "system", "content": "Other."}, *ASKED, *adding(5), DONE]},
            {"messages": [*ASKED, *as_text, *adding(3), DONE], "id": 0},
            {"messages": [ASKED[-1], *adding(1), *adding(1), *adding(3)]},
            {"response": "Done.", "output_tools": [{"name": "add", "arguments": {"n": 5}}] * 12},
            {"messages": [*ASKED, *adding(1), DONE, ASKED[-1], *adding(4), DONE]},
        ]
    )
    assert [row["reward"] for row in rows] == [1, 1, 1, 0, None]
    assert [row["scores"]["calls"] for row in rows[:4]] == [1, 2, 3, 12]
    assert summary["truncated"] == 0.2 and "over after 2 of" in rows[4]["error"]


def test_our_episodes_keep_their_ending_but_not_their_stored_score(tally):
    ours = {"trace_format": 1, "task_id": "1", "start": 3}
    cut = {"prompt": [], "tokens": [1], "logprobs": [0], "finish": "length", "version": 0}
    stale = {"score": {"reward": 0.5}, "error": "a reward failed"}
    _, rows = tally(
        [
            ours | {"messages": ASKED + adding(5), "meta": {"stopped": "turns"} | stale},
            ours | {"messages": ASKED + adding(5)[:1], "turns": [cut]},
            ours | {"messages": ASKED, "meta": {"stopped": "tokens"}},
            ours | {"messages": ASKED + adding(5), "meta": {"stopped": "error", "error": "hung"}},
            ours
            | {"messages": ASKED + adding(5), "meta": {"stopped": "failed", "error": "raised"}},
            ours | {"messages": [*ASKED, *adding(5), DONE], "meta": stale, "status": "failed"},
        ]
    )
    assert [row["reward"] for row in rows] == [1, 0, 0, None, 0, 1]
    assert [row["status"] for row in rows] == ["truncated"] * 3 + ["error", "failed", "ok"]
    assert [row["meta"].get("error") for row in rows] == [None, None, None, "hung", "raised", None]


def test_two_graders_are_compared(tally):
    rows = [{"messages": [*ASKED, *adding(n), DONE]} for n in (5, 4, 1, 6)]
    summary, scored = tally(rows, against_args={"slack": 1})
    old = summary["against"]
    assert (old["pass_rate"], old["newly_passed"], old["newly_failed"]) == (0.75, 0, 2)
    assert old["changes"] == {"score": -0.5, "total": 0, "calls": 0}
    assert [row["row"] for row in old["moved_most"]] == [1, 3]
    assert [row["against"]["change"] for row in scored] == [0, -1, 0, -1]
    never = sl.Env(episode=Tally, threshold=2)
    assert tally(rows, env_args={"slack": 1}, against=never)[0]["against"]["newly_passed"] == 3
    with pytest.raises(sl.InputError, match=r"unknown --against-arg 'slak'"):
        tally(rows, against_args={"slak": 1})
    with pytest.raises(sl.InputError, match="line 1: there is no task with the case_id 'c7'"):
        tally([rows[0] | {"case_id": "c7"}])


def test_the_public_retail_traces_score_as_they_are(public, tmp_path):
    folder = public / "retail"
    line = (
        f"score {folder}/teacher_traces.jsonl --env retail --data {folder}/retail_val.jsonl "
        f"--env-arg db={folder}/retail_db.json --against-arg grader=published --out {tmp_path}/o"
    )
    assert "only under --against" in CliRunner().invoke(app, line.split()).stdout
    rows = read_jsonl(tmp_path / "o")
    assert len(rows) == 39 and sum(row["against"]["passed"] for row in rows) == 38


def test_the_golden_retail_rows_score_as_they_are(public, tmp_path):
    folder = public / "retail"
    golden = [row for row in read_jsonl(folder / "grader_golden.jsonl") if row["split"] == "val"]
    options = {"db": str(folder / "retail_db.json"), "grader": "published"}
    job = {"env": "retail", "env_args": options, "data": folder / "retail_val.jsonl"}
    sl.score(write_jsonl(tmp_path / "g.jsonl", golden), out=tmp_path / "o", **job)
    rewards = [row["reward"] for row in read_jsonl(tmp_path / "o")]
    assert rewards == pytest.approx([row["score"] for row in golden], abs=0.0011)
    with pytest.raises(sl.InputError, match="several splits"):
        sl.score(folder / "grader_golden.jsonl", out=tmp_path / "o", **job)


@pytest.mark.parametrize("env", ["triage", "retail"])
def test_demonstrations_are_seeded_and_score_the_same_again(env, tmp_path):
    data, first, second = (tmp_path / name for name in "abc")
    for traces in (first, second):
        sl.tasks(env=env, count=12, out=data, traces=traces, mistakes=0.25)
    rows = read_jsonl(first)
    assert rows == read_jsonl(second) and sum(row["passed"] for row in rows) == 9
    assert all(row["passed"] == (row["meta"]["script"] == "reference") for row in rows)
    sl.score(first, env=env, data=data, out=second)
    assert rows == read_jsonl(second)


def test_labelled_rows_become_conversations_to_imitate(tiny, tmp_path):
    rows = [
        {"question": f"{n} + 1?", "choices": ["9", str(n + 1)], "answer": "B"} for n in range(3)
    ]
    data, answers = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "answers.jsonl"
    assert len(sl.tasks(env="mcq", data=data, count=2, traces=answers)) == 2
    replies = [row["messages"][-1]["content"] for row in read_jsonl(answers)]
    assert len(replies) == 2 and all(reply.endswith("<answer>B</answer>") for reply in replies)
    assert sl.sft(model=tiny(), data=answers, out=tmp_path / "run").metrics[-1]["n"] == 2
    with pytest.raises(sl.InputError, match="an input"):
        sl.tasks(env="mcq", data=data, traces=data)
    assert read_jsonl(data) == rows
    copy = tmp_path / "tasks.jsonl"
    read, again = sl.tasks(env="mcq", data=data, out=copy), sl.tasks(env="mcq", data=copy)
    assert [task.messages for task in again] == [task.messages for task in read]


@pytest.mark.parametrize(
    ("lacks", "options", "message"),
    [
        ("reference", {}, "no reference"),
        ("faulty_reference", {"mistakes": 0.5}, "no scripted mistakes"),
        ("", {"mistakes": 25}, "from 0 to 1"),
        ("", {"mistakes": 0.5, "traces": None}, "needs --traces"),
        ("", {"traces": "a"}, "its own file"),
        ("", {"data": "c", "split": "dev"}, "for generated tasks"),
    ],
)
def test_demonstrations_that_cannot_be_made(tmp_path, monkeypatch, lacks, options, message):
    monkeypatch.chdir(tmp_path)
    setattr(env := Triage(), lacks, None)
    with pytest.raises(sl.InputError, match=message):
        sl.tasks(env=env, **{"out": "a", "traces": "b"} | options)
    assert not list(tmp_path.iterdir())


def test_traces_of_other_tasks_with_the_same_ids_are_refused(tmp_path):
    log, out = tmp_path / "log", tmp_path / "out"
    for seed in (0, 1):
        sl.tasks(env="triage", count=3, seed=seed, out=tmp_path / f"{seed}.jsonl", traces=log)
    with pytest.raises(sl.InputError, match="line 1: its prompt is not that of task 'train-0'"):
        sl.score(log, env="triage", data=tmp_path / "0.jsonl", out=out)
    assert sl.score(log, env="triage", data=tmp_path / "1.jsonl", out=out)["pass_rate"] == 1
