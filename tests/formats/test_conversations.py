import csv
import json

import pytest
from support import write_jsonl

import stemloop as sl
from stemloop.formats.sft_data import read_sft_data

SYSTEM, ASK, SAY = (
    {"role": role, "content": text}
    for role, text in [("system", "Be brief."), ("user", "Sum\n\n1 2"), ("assistant", "3")]
)


def read(tmp_path, *rows, last_only=False):
    return read_sft_data(write_jsonl(tmp_path / "rows.jsonl", rows), last_only)[0]


@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, ASK, SAY]},
        {"messages": [SYSTEM, ASK, SAY, ASK]},
        {"messages": [SYSTEM, ASK, SAY], "answer": "a label"},
        {"messages": [SYSTEM, ASK], "response": "3"},
        {"system": "Be brief.", "prompt": ASK["content"], "completion": 3},
        {"system": "Be brief.", "instruction": "Sum", "context": "1 2", "response": "3"},
        {"system": "Be brief.", "prompt": "Sum", "input": "1 2", "completion": "3"},
        {"prompt": [SYSTEM, ASK], "completion": [SAY]},
        {"System": "Be brief.", "Instruction": "Sum", "Input": "1 2", "Output": "3"},
        {"system": "Be brief.", "instruction": ASK["content"], "input": "", "output": "3"},
        {"input": {"system": "Be brief.", "messages": [ASK]}, "target": SAY},
        {
            "conversations": [
                {"from": who, "value": m["content"]}
                for who, m in [("system", SYSTEM), ("human", ASK), ("gpt", SAY)]
            ]
        },
    ],
    ids=lambda row: ",".join(row),
)
def test_every_shape_gives_the_same_conversation(tmp_path, row, as_csv):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file, delimiter=";").writerows([row, cells])
    found = read_sft_data(f"{tmp_path}/rows.csv", False)[0] if as_csv else read(tmp_path, row)
    assert [(t.messages, t.info) for t in found] == [([SYSTEM, ASK, SAY], {"trained": [2]})]


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"messages": [ASK, SAY, ASK, SAY]}, [1, 3]),
        ({"messages": [SAY, ASK, SAY]}, [2]),
        ({"messages": [ASK, SAY | {"weight": 0}, ASK, SAY]}, [3]),
        ({"prompt": [ASK, SAY, ASK], "completion": "3"}, [3]),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, [3]),
        ({"input": {"messages": [ASK, SAY]}, "target": SAY}, [2]),
        ({"trace_format": 1, "start": 3, "messages": [ASK, SAY, ASK, SAY]}, [3]),
    ],
)
def test_only_the_replies_are_learned(tmp_path, row, trained):
    assert read(tmp_path, row)[0].info["trained"] == trained
    assert read(tmp_path, row, last_only=True)[0].info["trained"] == trained[-1:]


def test_sharegpt_calls_are_calls(tmp_path):
    call = {"name": "add", "arguments": {"a": 1}}
    turns = [
        ("human", "?"),
        ("function_call", json.dumps(call)),
        ("observation", "1"),
        ("gpt", "1"),
    ]
    row = {
        "conversations": [{"from": f, "value": v} for f, v in turns],
        "tools": '[{"name":"add"}]',
    }
    (task,) = read(tmp_path, row)
    assert task.messages[1]["tool_calls"][0]["function"] == call and len(task.tools) == 1
    assert (task.messages[2]["role"], task.info["trained"]) == ("tool", [1, 3])


def test_per_turn_rows_join_and_each_is_still_learned_once(tmp_path):
    ends = [{"role": "assistant", "content": text} for text in "ab"]
    first = {"prompt": [ASK], "completion": [SAY]}
    later = [{"prompt": [ASK, SAY, ASK], "completion": [end]} for end in ends]
    found = read(tmp_path, first, later[0], first, first, later[1])
    assert sorted(task.info["trained"] for task in found) == [[1], [1, 3], [1, 3]]


def test_the_public_per_turn_file_holds_the_teachers_conversations(public):
    whole, turns = (
        read_sft_data(str(public / "retail" / name), False)[0]
        for name in ("teacher_traces.jsonl", "retail_val_sft.jsonl")
    )
    assert (len(whole), len(turns)) == (39, 39)
    assert sum(len(task.info["trained"]) for task in turns) == 241


def test_cut_off_traces_are_left_out_and_counted(tmp_path, caplog):
    rows = [{"trace_format": 1, "messages": [ASK, SAY], "status": s} for s in ("ok", "truncated")]
    assert len(read(tmp_path, *rows)) == 1 and "left out 1 of 2" in caplog.text


def test_traces_that_did_not_pass_are_not_imitated(tmp_path):
    ungraded = {"trace_format": 1, "messages": [ASK, SAY], "reward": None, "passed": False}
    failed = ungraded | {"reward": 0.0, "scores": {"right": 0.0}}
    passed = ungraded | {"reward": 1.0, "scores": {"right": 1.0}, "passed": True}
    plain = {"messages": [ASK, SAY], "passed": False}
    ungraded |= {"messages": [SYSTEM, ASK, SAY]}
    assert [task.id for task in read(tmp_path, failed, passed, ungraded, plain)] == ["1", "2"]
    with pytest.raises(sl.InputError, match="none of its replies can be imitated: 1 did not pass"):
        read(tmp_path, failed)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "hello"}, "a row needs messages.*this one has text"),
        ({"messages": [ASK]}, "nothing to learn"),
        ({"messages": [ASK, SAY | {"content": " "}]}, "nothing to learn"),
        ({"messages": [{"role": "user", "contnet": "a"}, SAY]}, "the user's message is empty"),
        ({"question": "a", "choices": ["b", "c"], "answer": "A"}, ".*not see these choices"),
        ({"messages": "[{"}, "messages is not valid JSON"),
        ({"conversations": [{"from": "humann", "value": "a"}]}, "unknown role"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history must be"),
        ({"trace_format": "x", "messages": [ASK, SAY]}, "this trace is damaged"),
        ({"trace_format": 2, "messages": [ASK, SAY]}, "this trace was written by a newer"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(sl.InputError, match=f"rows.jsonl, line 2: {message}"):
        read(tmp_path, {"messages": [ASK, SAY]}, row)


def test_a_completion_is_learned_before_a_target(tmp_path):
    (task,) = read(tmp_path, {"prompt": "2 + 2?", "completion": "4", "target": "maths"})
    assert task.messages[-1]["content"] == "4"
