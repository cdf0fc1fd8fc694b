"""A row means the same to every command."""

import json

import pytest
from support import read_jsonl, write_jsonl

import stemloop as sl
from stemloop.chat import message_formats as dialects
from stemloop.envs.env import read_prompt
from stemloop.formats import row_formats
from stemloop.formats.readers import Row
from stemloop.formats.rows import read_row, read_task_prompt
from stemloop.formats.sft_data import read_sft_data
from stemloop.ui.readers import rollouts

LONG = 9400111899223197428490
SCHEMA = {"type": "object", "properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]}
TIMER = {"name": "timer", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TIMER}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, *minutes):
    functions = ({"name": "timer", "arguments": {"minutes": n}} for n in minutes)
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})


def result(text):
    return {"role": "tool", "content": text}


def tagged(minutes):
    return f'<tool_call>\n{{"name": "timer", "arguments": {{"minutes": {minutes}}}}}\n</tool_call>'


def printed(minutes):
    call = {"name": "timer", "arguments": json.dumps({"minutes": minutes})}
    return {"role": "tool_call", "content": repr(call)}


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


ASK, SAY, RUDE = user("Tea?"), reply("Yes."), reply("No.")
PAIR = [ASK, SAY]
TIMED = [ASK, reply("Two pots.", 3, 4), result("set"), result("set too"), SAY]
ROWS = {
    "prompt and input": (
        {"prompt": "Translate", "input": "chien", "completion": "dog"},
        [user("Translate\n\nchien"), reply("dog")],
    ),
    "Dolly": (
        {"instruction": "Who?", "context": "The abbey did.", "response": "The abbey."},
        [user("Who?\n\nThe abbey did."), reply("The abbey.")],
    ),
    "question and answer": ({"Question": "Tea?", "Answer": "Yes."}, PAIR),
    "texts that spell JSON": (
        {"prompt": '{"city": "Oslo"}', "completion": '"Norway"'},
        [user('{"city": "Oslo"}'), reply('"Norway"')],
    ),
    "plain columns with telling names": (
        {"prompt": "Tea?", "completion": "Yes.", "request": "refund", "conversation": "c-17"}
        | {"type": "message", "instructions": "Grade kindly.", "history": "none"},
        PAIR,
    ),
    "a prompt that looks like a message": (
        {"prompt": '{"call_id": 7, "role": "admin"}', "completion": "Yes."},
        [user('{"call_id": 7, "role": "admin"}'), SAY],
    ),
    "an extraction": (
        {"prompt": '{"messages": 3}', "response": '{"a": 1}', "score": 0, "instructions": "x"},
        [user('{"messages": 3}'), reply('{"a": 1}')],
    ),
    "a history, and JSON as the reply": (
        {"messages": [ASK], "response": '{"error": {"code": 4}}'},
        [ASK, reply('{"error": {"code": 4}}')],
    ),
    "LangChain's roles": ({"messages": [ASK | {"role": "human"}, SAY | {"role": "ai"}]}, PAIR),
    "a long integer": (
        {"messages": [ASK, reply("", LONG)], "tools": TOOLS},
        [ASK, reply("", LONG)],
    ),
    "tau-bench": ({"task_id": 1, "reward": 1.0, "info": {}, "traj": PAIR}, PAIR),
    "LLaMA-Factory": (
        {
            "messages": [
                {"role": m["role"], "content": [{"type": "text", "value": m["content"]}]}
                for m in PAIR
            ]
        },
        PAIR,
    ),
    "Hermes": (
        {
            "conversations": sharegpt(
                ("system", "You are a function calling AI model. <tools>[timer]</tools>"),
                ("human", "Tea?"),
                ("gpt", f"Two pots.\n{tagged(3)}\n{tagged(4)}"),
                (
                    "tool",
                    "<tool_response>\nset\n</tool_response>\n"
                    "<tool_response>\nset too\n</tool_response>\n",
                ),
                ("gpt", "Yes."),
            ),
            "tools": json.dumps(TOOLS),
        },
        TIMED,
    ),
    "talk of tags": (
        {"messages": [user("<tool_response>a</tool_response>"), reply(tagged(3))]},
        [user("<tool_response>a</tool_response>"), reply(tagged(3))],
    ),
    "Toucan's SFT config": (
        {
            "tools": json.dumps(TOOLS),
            "messages": json.dumps(
                [ASK, reply("Two pots."), printed(3), printed(4)]
                + [{"role": "tool_response", "content": text} for text in ("set", "set too")]
                + [SAY]
            ),
        },
        TIMED,
    ),
    "xLAM": (
        {
            "query": "Tea?",
            "answers": '[{"name": "timer", "arguments": {"minutes": 4}}]',
            "tools": '[{"name": "timer", "parameters": {"minutes": {"type": "int"}}}]',
        },
        [ASK, reply("", 4)],
    ),
    "OpenAI's pairs": (
        {"input": {"messages": [ASK]}, "preferred_output": [SAY], "non_preferred_output": [RUDE]},
        PAIR,
    ),
    "TRL's pairs": ({"prompt": "Tea?", "chosen": "Yes.", "rejected": "No."}, PAIR),
    "TRL's whole pairs": ({"chosen": [*PAIR, *PAIR], "rejected": [*PAIR, ASK, RUDE]}, PAIR * 2),
    "UltraFeedback's pairs": (
        {"prompt": "Tea?", "messages": PAIR, "chosen": PAIR, "rejected": [ASK, RUDE]},
        PAIR,
    ),
    "ShareGPT pairs": (
        {
            "conversations": sharegpt(("human", "Tea?")),
            "chosen": {"from": "gpt", "value": "Yes."},
            "rejected": {"from": "gpt", "value": "No."},
        },
        PAIR,
    ),
    "LiteLLM": (
        {
            "messages": [ASK],
            "model_parameters": {"tools": TOOLS},
            "status": "success",
            "response": {"id": "r", "choices": [{"message": reply("", 4)}]},
        },
        [ASK, reply("", 4)],
    ),
    "Bedrock": (
        {
            "modelId": "m",
            "requestId": "r",
            "input": {
                "inputContentType": "application/json",
                "inputBodyJson": {
                    "system": [{"text": "Brew."}],
                    "messages": [{"role": "user", "content": [{"text": "Tea?"}]}],
                    "toolConfig": {
                        "tools": [{"toolSpec": {"name": "timer", "inputSchema": {"json": SCHEMA}}}]
                    },
                },
            },
            "output": {
                "outputContentType": "application/json",
                "outputBodyJson": {
                    "output": {
                        "message": {
                            "role": "assistant",
                            "content": [{"toolUse": {"name": "timer", "input": {"minutes": 4}}}],
                        }
                    },
                    "stopReason": "tool_use",
                },
            },
        },
        [{"role": "system", "content": "Brew."}, ASK, reply("", 4)],
    ),
    "Gemini": (
        {
            "systemInstruction": {"parts": [{"text": "Brew."}]},
            "contents": [{"role": "user", "parts": [{"text": "Tea?"}]}],
            "tools": [{"functionDeclarations": [TIMER]}],
            "response": {
                "candidates": [
                    {
                        "content": {
                            "role": "model",
                            "parts": [{"functionCall": {"name": "timer", "args": {"minutes": 4}}}],
                        },
                        "finishReason": "STOP",
                    }
                ]
            },
        },
        [{"role": "system", "content": "Brew."}, ASK, reply("", 4)],
    ),
}


def learned(path):
    return [(t.messages, t.tools, t.info) for t in read_sft_data(str(path), False)[0]]


@pytest.mark.parametrize("name", ROWS)
def test_every_command_reads_the_same_conversation(tmp_path, name):
    row, messages = ROWS[name]
    tools = TOOLS if any("tool_calls" in message for message in messages) else []
    file = write_jsonl(tmp_path / "rows.jsonl", [row])
    ((direct, offered, _),) = learned(file)
    assert (direct, offered) == (messages, tools)

    sl.ingest(file, out=tmp_path / "traces.jsonl")
    assert learned(tmp_path / "traces.jsonl") == learned(file)
    for number, source in enumerate([file, tmp_path / "traces.jsonl"]):
        sl.curate(source, out=tmp_path / f"set{number}", holdout=0, redact=False)
        assert learned(tmp_path / f"set{number}" / "train.jsonl") == learned(file)

    assert read_prompt(Row(0, "", row)) == messages[:-1]
    (shown,) = rollouts.read_page(tmp_path / "rows.jsonl").rollouts
    assert shown.trace.messages == messages


@pytest.mark.parametrize("name", [name for name in ROWS if "pairs" in name])
def test_a_pair_keeps_its_rejected_reply(name):
    (part,) = read_row(ROWS[name][0])
    (chosen,) = part.replies
    assert chosen["meta"]["rejected"] == RUDE and chosen["meta"]["scores"] == {"correct": 1}


@pytest.mark.parametrize("name", ["xLAM", "Hermes", "Toucan's SFT config", "LiteLLM", "Gemini"])
def test_calls_become_tasks_and_are_scored(tmp_path, name):
    row, messages = ROWS[name]
    data = write_jsonl(tmp_path / "rows.jsonl", [row])
    sl.tasks(env="toolcall", data=data, out=tmp_path / "tasks.jsonl")
    (task,) = read_jsonl(tmp_path / "tasks.jsonl")
    calls = next(message["tool_calls"] for message in messages if "tool_calls" in message)
    assert task["expected_calls"] == [call["function"] for call in calls]
    assert task["tools"] == TOOLS and task["messages"][-1] == ASK


@pytest.mark.parametrize("name", ["Dolly", "tau-bench", "Bedrock", "Gemini", "LLaMA-Factory"])
def test_score_grades_the_same_reply(tmp_path, name):
    row, messages = ROWS[name]
    replies = write_jsonl(tmp_path / "replies.jsonl", [row | {"task_id": "a"}])
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"id": "a", "messages": messages[:-1]}])

    def same(task, trace):
        return float(trace.messages[-1] == messages[-1])

    assert sl.score(replies, env=same, data=tasks, out=tmp_path / "out.jsonl")["reward"] == 1


@pytest.mark.parametrize(
    "more",
    [
        {"context": "hidden", "input": "hidden"},
        {"context": "hidden", "target": "A"},
        {"instructions": "Accept only A", "config": {"system": "linux"}},
        {"request": "refund", "conversation": "c-17", "traj": [ASK, RUDE], "functions": ["add"]},
        {"history": "asthma", "rating": "hard", "error": "x", "image": "a.png", "query": "q"},
    ],
    ids=str,
)
def test_a_tasks_other_columns_are_hidden_from_the_model(tmp_path, more):
    assert read_prompt(Row(0, "", {"question": "Tea?", "answer": "A"} | more)) == [ASK]
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"id": "a", "question": "Tea?"}])
    replies = write_jsonl(tmp_path / "replies.jsonl", [{"id": "a", "reply": "Yes."} | more])
    options = {"env": lambda task, trace: trace.reply == "Yes.", "out": tmp_path / "out.jsonl"}
    assert sl.score(replies, data=tasks, **options)["reward"] == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("<image>Colour?"), SAY], "images": ["door"]}, "the row has images"),
        ({"prompt": "Colour?", "response": "Red", "image": "a.JPG"}, "the row has image;"),
        ({"messages": PAIR, "audio": {"bytes": "AA=="}}, "the row has audio"),
        ({"chosen": "Human: a Assistant: b", "rejected": "c"}, "preference pair has no prompt"),
        ({"question": "Capital?", "answer": ["Paris", "paris"]}, "answer is a list"),
        ({"id": "r", "score": 0}, "feedback on a response.*stemloop ingest"),
        ({"messages": [ASK, {"role": "tool_call", "content": "timer("}]}, "neither JSON nor"),
        (
            {"request": {"input": "And?", "previous_response_id": "r"}, "response": "Yes."},
            "whose start was not logged",
        ),
    ],
)
def test_what_would_be_learned_wrongly_is_refused(tmp_path, row, cause):
    with pytest.raises(sl.InputError, match=f"rows.jsonl, line 1: .*{cause}"):
        learned(write_jsonl(tmp_path / "rows.jsonl", [row]))


def test_a_line_may_be_a_bare_list_of_messages(tmp_path):
    assert learned(write_jsonl(tmp_path / "rows.jsonl", [PAIR, PAIR * 2]))[1][0] == PAIR * 2


def test_the_shortcut_for_openais_steps_changes_nothing(monkeypatch):
    call = {"id": "c", "function": {"name": "timer", "arguments": '{"minutes": 4}'}}
    steps = [
        {"role": "assistant", "content": None, "tool_calls": [call, call | {"id": ""}]},
        {"role": "tool", "content": "set", "tool_call_id": "c"},
        {"role": "tool", "content": "", "tool_call_id": None},
    ]
    assert all(map(dialects._fast_openai_message, steps))
    fast = dialects.parse_messages(steps)
    monkeypatch.setattr(dialects, "_fast_openai_message", lambda raw: None)
    assert dialects.parse_messages(steps) == fast


def test_the_shortcut_for_opentelemetrys_messages_changes_nothing(monkeypatch):
    call = {"type": "tool_call", "id": "c", "name": "timer", "arguments": {"minutes": 4}}
    steps = [
        {"role": "user", "parts": [{"type": "text", "content": "Tea?"}]},
        {"role": "assistant", "parts": [call], "finish_reason": "tool_call"},
        {
            "role": "tool",
            "parts": [{"type": "tool_call_response", "id": "c", "response": {"a": 1}}],
        },
    ]
    assert all(map(dialects._fast_otel_message, steps))
    fast = dialects.parse_messages(steps)
    monkeypatch.setattr(dialects, "_fast_otel_message", lambda raw: None)
    assert dialects.parse_messages(steps) == fast


def test_a_container_image_is_no_picture():
    assert read_row({"messages": PAIR, "image": "python:3.12"})[0].messages == PAIR


NAMED = {"type": "function", "function": {"name": "timer"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}}


@pytest.mark.parametrize(
    "settings",
    [
        {"response_format": FORMAT, "tool_choice": NAMED},
        {
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "tool_choice": {"type": "function", "name": "timer"},
        },
        {
            "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "tool_choice": {"type": "tool", "name": "timer"},
        },
        {
            "generationConfig": {"responseSchema": SCHEMA | {"type": "OBJECT"}},
            "toolConfig": {
                "functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["timer"]}
            },
        },
        {"format": SCHEMA, "toolConfig": {"toolChoice": {"tool": {"name": "timer"}}}},
    ],
    ids=["chat", "responses", "anthropic", "gemini", "ollama and bedrock"],
)
def test_what_shaped_the_request_stays_with_the_reply(settings):
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    response = {"id": "r", "model": "m", "usage": usage, "choices": [{"message": SAY}]}
    row = {"request": {"messages": [ASK]} | settings, "response": response, "latency_ms": 250}
    assert read_row(row)[0].replies[0]["meta"] == {
        "id": "r",
        "model": "m",
        "usage": usage,
        "seconds": 0.25,
        "response_format": FORMAT,
        "tool_choice": NAMED,
    }


def test_a_format_in_the_table_is_read_by_every_command(tmp_path, monkeypatch):
    def convert(row):
        ticket = row.take("ticket")
        row.values |= {"prompt": ticket["asked"], "completion": ticket["answered"]}

    row = {"id": "t1", "ticket": {"asked": "Where is it?", "answered": "Here."}, "rating": "up"}
    (log := tmp_path / "log.jsonl").write_text(json.dumps(row))
    with pytest.raises(sl.InputError):
        sl.ingest(log, out=tmp_path / "traces.jsonl")

    added = row_formats.RowFormat(lambda row: "ticket" in row.values, convert)
    monkeypatch.setattr(row_formats, "ROW_FORMATS", [*row_formats.ROW_FORMATS, added])
    assert sl.ingest(log, out=tmp_path / "traces.jsonl")["found"]["approved"] == 1
    assert sl.curate(log, out=tmp_path / "data")["kept"] == 1
    (task,), _ = read_sft_data(str(log), False)
    assert [message["content"] for message in task.messages] == ["Where is it?", "Here."]
    assert read_task_prompt(row)[0] == task.messages[:1]
