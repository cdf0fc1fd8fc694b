import copy
import json
import random

import pytest
from support import write_jsonl

import stemloop as sl
from stemloop.errors import InputError
from stemloop.formats.sft_data import read_sft_data
from stemloop.formats.traces import trace_to_row

SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
FUNCTION = {"name": "find", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
STORY = ["system: Help.", "user: Order 7?", "assistant: find({'id': 7})", "tool: sent"]
STORY.append("assistant: It was sent.")
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
CHAT = [
    {"role": "system", "content": "Help."},
    {"role": "user", "content": "Order 7?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "sent"},
    {"role": "assistant", "content": "It was sent."},
]


def completion(n, end="stop"):
    choices = [{"index": 0, "message": CHAT[n], "finish_reason": end}]
    return {
        "id": f"chatcmpl-{n}",
        "object": "chat.completion",
        "created": 1790000000 + n,
        "choices": choices,
    }


def request(n):
    return {"model": "m", "messages": CHAT[:n], "tools": [TOOL]}


def responses():
    thought = {
        "type": "reasoning",
        "id": "rs",
        "summary": [{"type": "summary_text", "text": "Hm."}],
    }
    call = {"type": "function_call", "id": "fc", "call_id": "c1", **CALL["function"]}
    said = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "It was sent."}],
    }
    result = {"type": "function_call_output", "call_id": "c1", "output": "sent"}
    body = {"instructions": "Help.", "tools": [{"type": "function", **FUNCTION}]}
    return [
        {
            "request": body | {"input": [result], "previous_response_id": "resp_1"},
            "response": {"id": "resp_2", "output": [said]},
        },
        {
            "request": body | {"input": "Order 7?"},
            "response": {"id": "resp_1", "output": [thought, call]},
        },
    ]


def anthropic():
    use = {"type": "tool_use", "id": "c1", "name": "find", "input": {"id": 7}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "text", "text": "sent"}],
    }
    messages = [
        CHAT[1],
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    body = {
        "system": [{"type": "text", "text": "Help."}],
        "tools": [{"name": "find", "input_schema": SCHEMA}],
    }
    replies = [
        [{"type": "thinking", "thinking": "Hm."}, use],
        [{"type": "text", "text": "It was sent."}],
    ]
    return [
        {
            "request": body | {"messages": messages[:n]},
            "response": {
                "type": "message",
                "role": "assistant",
                "content": reply,
                "stop_reason": "end_turn",
            },
        }
        for n, reply in zip((1, 3), replies, strict=True)
    ]


def sharegpt():
    turns = {"human": "Order 7?", "function_call": '{"name": "find", "arguments": {"id": 7}}'}
    turns |= {"observation": "sent", "gpt": "It was sent."}
    talk = [{"from": speaker, "value": value} for speaker, value in turns.items()]
    return [{"conversations": talk, "system": "Help.", "tools": json.dumps([FUNCTION])}]


LOGS = {
    "openai-chat": [{"request": request(n), "response": completion(n)} for n in (2, 4)],
    "openai-chat mixed": [request(n) | completion(n) for n in (2, 4)],
    "openai-responses": responses(),
    "openai-batch": [
        *(
            {"custom_id": n, "response": {"status_code": 200, "body": completion(n)}, "error": None}
            for n in (4, 2)
        ),
        *({"custom_id": n, "method": "POST", "body": request(n)} for n in (2, 4)),
    ],
    "anthropic": anthropic(),
    "anthropic-batch": [
        half
        for n, row in enumerate(anthropic())
        for half in (
            {"custom_id": n, "params": row["request"]},
            {"custom_id": n, "result": {"type": "succeeded", "message": row["response"]}},
        )
    ],
    "sharegpt": sharegpt(),
    "chat": [{"messages": CHAT, "tools": [TOOL]}],
}


@pytest.mark.parametrize("name", LOGS)
def test_each_log_gives_the_same_conversation(ingest, name):
    found = ingest(*LOGS[name])
    (row,) = found.rows
    assert found.said == [STORY] and (row["tools"], row["start"], found.aside) == ([TOOL], 2, [])
    assert found.summary["formats"] == {name.split()[0]: 1}
    if name.startswith(("anthropic", "openai-responses")):
        assert row["messages"][2]["reasoning_content"] == "Hm."


def test_a_stored_completion_finds_its_messages(ingest):
    listed = [message | {"id": f"chatcmpl-4-{i}"} for i, message in enumerate(CHAT[:4])]
    found = ingest({"object": "list", "data": [completion(4, "length")]}, {"data": listed[::-1]})
    assert found.said == [STORY] and found.rows[0]["status"] == "truncated"


def served(name, *texts, **fields):
    """A row as the server records it."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    trace = sl.Trace([CHAT[0], *messages], start=len(texts), **fields)
    return trace_to_row(trace) | {"id": name}


def test_requests_join_and_keep_the_lowest_and_latest_feedback(ingest):
    one, two = served("1", "a", "b"), served("2", "a", "b", "c", "d", scores={"feedback": 1})
    late = one | {"scores": {"feedback": 0}, "meta": {"comments": ["no"], "info": {"answer": "x"}}}
    (row,) = ingest(one, one | {"scores": {"feedback": -5}}, two, late).rows
    assert (row["id"], row["start"], len(row["messages"])) == ("1", 2, 5)
    assert row["scores"] == {"feedback": 0} and row["meta"]["highest"] == {"feedback": 1}
    assert [row["meta"][key] for key in ("comments", "info", "joined")] == [
        ["no"],
        {"answer": "x"},
        ["1", "2"],
    ]


def test_like_requests_stay_apart(ingest):
    found = ingest(served("1", "a", "b"), served("2", "a", "b"), served("3", "a", "b", "c", "d"))
    assert [(row["id"], len(row["messages"])) for row in found.rows] == [("1", 3), ("2", 5)]
    sessions = [served(s, *texts, meta={"session": s}) for s, texts in (("x", "ab"), ("y", "abcd"))]
    assert len(ingest(*sessions).rows) == 2


def test_a_few_shot_prefix_joins_nothing_even_if_it_was_once_said(ingest):
    rows = [served("0", "a", "b"), *(served(q, "a", "b", q, "d") for q in "xy")]
    assert [(row["id"], row["start"]) for row in ingest(*rows).rows] == [
        ("0", 2),
        ("x", 4),
        ("y", 4),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_interleaved_users_come_out_whole_and_each_reply_once(ingest, seed):
    rng = random.Random(seed)
    talks = [["hi", "hello", *(f"{n} {i}" for i in range(2 * rng.randrange(4)))] for n in range(40)]
    turns = [n for n, talk in enumerate(talks) for _ in talk[::2]]
    rng.shuffle(turns)
    rows = [served(str(i), *talks[n][: 2 * turns[: i + 1].count(n)]) for i, n in enumerate(turns)]
    found = ingest(*rows).rows
    assert sorted([m["content"] for m in row["messages"][1:]] for row in found) == sorted(talks)
    assert {row["start"] for row in found} == {2}


def test_a_branch_of_a_kept_history_has_it_as_context(ingest):
    def turn(name, previous):
        body = {"input": f"ask {name}", "previous_response_id": previous}
        return {
            "request": body,
            "response": {"id": name, "output": [{"role": "assistant", "content": name}]},
        }

    found = ingest(*map(turn, "abcdef", [None, "a", "a", "lost", "f", "e"]))
    assert [
        (row["start"], said[-1], len(said))
        for row, said in zip(found.rows, found.said, strict=True)
    ] == [(1, "assistant: b", 4), (3, "assistant: c", 4)]
    assert found.summary["reasons"] == {"no_history": 2}


def test_traces_and_chat_rows_lose_nothing(ingest):
    messages = [CHAT[1], CHAT[4] | {"weight": 0}, CHAT[1], CHAT[4]]
    graded = served(
        "t", "a", "b", task_id="7", cluster="k", reward=0.5, passed=True, scores={"x": None}
    )
    graded |= {"turns": [{"tokens": [1]}], "mine": [1]}
    plain = {
        "id": 1,
        "messages": messages,
        "cluster": "k",
        "task_id": "9",
        "answer": "A",
        "thumbs": "down",
    }
    ours, chat, twin = ingest(graded, plain, plain).rows
    assert ours | {"meta": {}} == graded
    assert {key: chat[key] for key in plain} == plain | {"id": "1"} and twin["id"] == "1~2"
    assert chat["scores"] == {"thumbs": 0, "feedback": 0} and chat["reward"] is None


@pytest.mark.parametrize(
    ("fields", "options", "feedback"),
    [
        ({"feedback": True}, {}, 1),
        ({"thumbs_down": True}, {}, 0),
        ({"feedback": {"score": -1, "comment": "bad"}}, {}, 0),
        ({"rating": 4}, {}, 4),
        ({"scores": {"is_toxic": True}}, {}, None),
        ({"scores": [{"name": "solved", "value": "yes"}]}, {"feedback": "solved"}, 1),
    ],
)
def test_feedback(ingest, fields, options, feedback):
    (row,) = ingest({"messages": CHAT, **fields}, **options).rows
    assert row["scores"].get("feedback") == feedback


def test_the_output_can_be_scored(ingest, tmp_path):
    found = ingest(*LOGS["anthropic"], {"prompt": "Order 8?", "completion": "Lost."})
    tasks = write_jsonl(
        tmp_path / "tasks.jsonl",
        [{"id": row["id"], "messages": row["messages"][: row["start"]]} for row in found.rows],
    )
    options = {"env": lambda task, trace: float("sent" in trace.reply), "data": tasks}
    assert sl.score(found.summary["out"], out=tmp_path / "scored.jsonl", **options)["reward"] == 0.5


def test_what_cannot_be_read_is_set_aside_with_its_reason(ingest):
    broken = CHAT[2] | {"tool_calls": [{"function": {"name": "find", "arguments": '{"id'}}]}
    wrong = {
        "unknown_format": {"level": "info"},
        "bad_message": {"messages": [{"role": "narrator", "content": "a"}]},
        "bad_call": {"messages": [CHAT[1], broken]},
        "not_text": {"messages": [{"role": "user", "content": [{"type": "image_url"}]}, CHAT[4]]},
        "newer_format": served("1", "a", "b") | {"trace_format": 2},
        "malformed": {"resourceSpans": 3},
        "unpaired": {"custom_id": "1", "body": request(2)},
        "no_reply": {"messages": CHAT[:2]},
        "no_prompt": {"messages": [CHAT[4]]},
    }
    found = ingest({"messages": CHAT}, *wrong.values())
    assert found.summary["read"] == 10 and found.summary["reasons"] == dict.fromkeys(wrong, 1)
    lines = {row["reason"]: int(row["where"].split()[-1]) for row in found.aside}
    assert lines == {reason: line for line, reason in enumerate(wrong, 2)}
    assert found.aside[0]["record"] == wrong["unknown_format"]
    assert ingest({"messages": CHAT}).summary["set_aside_file"] is None


def test_no_damaged_record_stops_the_rest_or_spoils_the_output(ingest, public):
    rng = random.Random(0)
    real = [json.loads(path.read_text()) for path in sorted((public / "traces").glob("[al]*.json"))]
    samples = [*(row for rows in LOGS.values() for row in rows), *real, served("1", "a", "b")]
    damaged = []
    for number in range(1500):
        row = node = json.loads(json.dumps(rng.choice(samples)).replace('d": "', f'd": "{number}'))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not node[key] or not isinstance(node[key], dict | list) or rng.random() < 0.3:
                break
            node = node[key]
        node[key] = copy.deepcopy(rng.choice([None, 3, "x", [], [1], {}, {"a": []}, True, -1e30]))
        damaged.append(row)
    found = ingest(*damaged)
    assert len(found.rows) > 300 and len(found.aside) > 300
    assert len({row["id"] for row in found.rows}) == len(found.rows)
    assert read_sft_data(found.summary["out"], last_only=False)


def test_a_range_of_time_keeps_conversations_whole(ingest):
    def at(day, *texts):
        return served(str(day), *texts, meta={"time": f"2026-01-{day:02}T00:00:00Z"})

    rows = [at(1, "x", "y"), at(2, "a", "b"), at(4, "a", "b", "c", "d"), at(9, "z", "z")]
    found = ingest(*rows, since="2026-01-03", until="2026-01-09")
    assert [len(said) for said in found.said] == [5] and found.summary["outside_range"] == 2


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.jsonl", {}, "no such file"),
        ("in.jsonl", {"out": "in.jsonl"}, "would overwrite"),
        ("in.jsonl", {"out": "out.csv"}, "the output is JSONL"),
        ("in.jsonl", {"since": "yesterday"}, "since: give a time"),
        ("in.jsonl", {"since": "1d", "until": "2d"}, "earlier than until"),
        ("in.jsonl", {}, r"in.jsonl, line 1: not a known trace format; its fields are a"),
        ("mlflow:x", {}, "--mlflow-uri"),
        ("appinsights:x", {}, "a workspace's id"),
        ("appinsights:" + "0" * 36, {}, "--credential cli"),
        ("appinsights:" + "0" * 36, {"credential": "default"}, "'cli' or 'environment'"),
        ("appinsights:" + "0" * 36, {"credential": "environment"}, "needs AZURE_TENANT_ID"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(tmp_path, monkeypatch, source, options, message):
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_TRACKING_URI", "AZURE_TENANT_ID"):
        monkeypatch.delenv(name, raising=False)
    write_jsonl("in.jsonl", [{"a": 1}])
    with pytest.raises(InputError, match=message):
        sl.ingest(source, **{"out": "out.jsonl"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
