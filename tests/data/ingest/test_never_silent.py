"""Inputs that could be misread without a sign."""

import json

import pytest
from support import write_jsonl

from stemloop.errors import InputError

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
FUNCTION = {"name": "f", "arguments": "{}"}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": FUNCTION}]}
ITEM = {"type": "function_call", "call_id": "c", **FUNCTION}
DANGLING = ["user: q", "assistant: f({})", "assistant: a"]
LONG = "x" * 9000


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


Q, A = user("q"), reply("a")
SAID = A | {"type": "message"}
GOOD = {"messages": [user("fine"), A]}


def logged(name, asked, answered, **more):
    response = {"id": name, "choices": [{"message": answered}]}
    return {"request": {"messages": asked}, "response": response, **more}


def span(trace, n, asked, answered, parent=None, **more):
    """As a row of Application Insights."""
    values = {"gen_ai.input.messages": asked, "gen_ai.output.messages": answered}
    values["gen_ai.operation.name"] = "chat"
    values |= {key.replace("__", "."): value for key, value in more.items()}
    spelt = {k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items() if v}
    ids = {"operation_Id": trace, "id": str(n), "operation_ParentId": parent}
    return ids | {"timestamp": f"2026-01-01T00:00:0{n}Z", "customDimensions": spelt}


def cut(value, **style):
    return json.dumps(value, **style)[:8192]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [Q, CALL, SAID]},
        {"request": {"input": "q"}, "response": {"output": [ITEM, SAID]}},
        span("t", 1, [Q], [CALL, A]),
        span("t", 1, [Q], [CALL, A], gen_ai__operation__name="invoke_agent"),
    ],
)
def test_an_unanswered_call_stays_apart_from_the_text_after_it(ingest, record):
    assert ingest(record).said == [DANGLING]


def test_text_between_a_call_and_its_result_is_the_same_turn(ingest):
    result = {"type": "function_call_output", "call_id": "c", "output": "r"}
    found = ingest(
        {"request": {"input": "q"}, "response": {"output": [ITEM, SAID]}},
        {"request": {"input": [Q, ITEM, SAID, result]}, "response": {"output": [SAID]}},
    )
    assert found.said == [["user: q", "assistant: af({})", "tool: r", "assistant: a"]]


def test_an_agents_call_gets_its_result_before_the_answer(ingest):
    tool = {"gen_ai.tool.call.id": "c", "gen_ai.tool.call.result": "r"}
    found = ingest(
        span("t", 1, [Q], [CALL, A], gen_ai__operation__name="invoke_agent"),
        span("t", 2, None, None, "1", gen_ai__operation__name="execute_tool", **tool),
    )
    assert found.said == [[*DANGLING[:2], "tool: r", "assistant: a"]]


@pytest.mark.parametrize(
    "response",
    [
        {"error": "rate limited"},
        {"status_code": 502, "body": "Bad Gateway"},
        {"status_code": 500, "body": {"detail": "oops"}},
    ],
)
def test_a_failure_is_not_a_reply(ingest, response):
    found = ingest({"request": {"messages": [Q]}, "response": response})
    assert found.said == [["user: q"]] and found.rows[0]["status"] == "error"


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"request": {"messages": [Q]}, "response": 'data: {"id": 1}\n\n'}, "streamed"),
        ({"request": {"messages": [Q]}, "response": [{"type": "message_start"}]}, "streamed"),
        ({"request": {"input": "q"}, "response": {"object": "list", "data": []}}, "no_model_call"),
        ({"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {}}]}]}]}, "no_spans"),
        ({"traceId": None, "sessionId": "s", "name": "rating", "value": 0}, "unpaired"),
        (span("t", 1, cut([user(LONG)], indent=2)[:99], [A]), "cut_off"),
        (span("t", 1, [Q], cut([reply(LONG)], indent=2)), "cut_off"),
        (span("t", 1, [Q], LONG[:8192]), "cut_off"),
        (span("t", 1, [Q], [A], gen_ai__system_instructions=LONG[:8192]), "cut_off"),
    ],
)
def test_what_is_no_whole_reply_is_set_aside(ingest, record, reason):
    found = ingest(GOOD, record)
    assert len(found.rows) == 1 and found.summary["reasons"] == {reason: 1}


def test_a_cut_copy_does_not_replace_the_whole_value(ingest):
    found = ingest(span("t", 1, [user(LONG)], [A]), span("t", 1, cut([user(LONG)]), [A]))
    assert found.said == [[f"user: {LONG}", "assistant: a"]]


def test_a_lost_call_under_a_wrapper_is_counted(ingest):
    inner = span("t", 2, [Q], [CALL], "1"), span("t", 3, cut([user(LONG)]), [A], "1")
    assert ingest(span("t", 1, [Q], [A]), *inner).summary["reasons"] == {"cut_off": 1}


def test_a_thread_is_not_followed_past_a_lost_call(ingest):
    asked = [[Q], cut([user(LONG)]), [user("and")], [user("then")]]
    found = ingest(*(span(f"t{n}", n, a, [A], gen_ai__thread__id="x") for n, a in enumerate(asked)))
    assert found.said == [["user: q", "assistant: a"]]
    assert found.summary["reasons"] == {"cut_off": 1, "no_history": 1}


def test_a_side_call_is_not_added_to_a_thread_that_sends_its_history(ingest):
    asked = [[Q], [Q, A, user("more")], [user("Write a title")]]
    found = ingest(*(span(f"t{n}", n, a, [A], gen_ai__thread__id="x") for n, a in enumerate(asked)))
    assert list(map(len, found.said)) == [4, 2]


@pytest.mark.parametrize("key", ["session.id", "gen_ai.conversation.id"])
def test_sessions_in_one_trace_stay_apart(ingest, key):
    rows = ingest(*(span("t", n, [Q], [A], **{key: f"s{n}"}) for n in (1, 2))).rows
    assert [row["meta"]["session"] for row in rows] == ["s1", "s2"]


def test_a_request_carries_on_its_own_users_conversation(ingest):
    rows = ingest(
        logged("1", [Q], A, user_id="ann"),
        logged("2", [Q], A, user_id="bob", feedback=0),
        logged("3", [Q, A, user("more")], A, user_id="ann"),
    ).rows
    assert {row["id"]: len(row["messages"]) for row in rows} == {"1": 4, "2": 2}


def test_a_copy_without_feedback_does_not_erase_it(ingest):
    (row,) = ingest(logged("1", [Q], A, feedback=0), logged("1", [Q], A)).rows
    assert row["scores"] == {"feedback": 0}


def test_feedback_may_name_a_field(ingest):
    assert ingest(GOOD | {"stars": 2}, feedback="stars").rows[0]["scores"]["feedback"] == 2


def test_an_earlier_output_among_the_logs_adds_no_copies(ingest, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    records = [logged("1", [Q], A), logged("2", [Q, A, Q], A), GOOD]
    write_jsonl(logs / "old.jsonl", ingest(*records, logged("gone", [user("x")], A)).rows)
    write_jsonl(logs / "app.jsonl", [*records, logged("3", [Q, A, Q, A, Q], A)])
    found = ingest(logs)
    assert list(map(len, found.said)) == [2, 6, 2] and found.summary["reasons"] == {"repeated": 2}


def generation(**more):
    seen = {"id": "o", "type": "GENERATION", "input": [Q], "output": A}
    return {"trace": {"id": "t"}, "observations": [seen | more]}


def offering(*tools):
    return {"request": {"messages": [Q], "tools": tools}, "response": A}


@pytest.mark.parametrize(
    "record",
    [
        span("t", 1, [Q], [A], llm__invocation_parameters={"tools": [TOOL]}),
        span("t", 1, [Q], [A], input__value={"messages": [Q], "tools": [TOOL]}),
        generation(modelParameters={"tools": json.dumps([TOOL])}),
        generation(metadata={"tools": [TOOL]}),
        offering({"type": "namespace", "name": "crm", "tools": [TOOL["function"]]}),
        offering(TOOL, {"type": "web_search_20250305", "name": "web_search"}),
    ],
)
def test_schemas_are_found_and_none_is_made_up(ingest, record):
    assert ingest(record).rows[0]["tools"] == [TOOL]


@pytest.mark.parametrize("text", ['"q"', '{"role": "admin"}', '{"error": {"a": 1}}', "[]", '{"a'])
def test_a_completion_is_kept_as_it_was_written(ingest, text):
    found = ingest({"prompt": '"q"', "completion": text})
    assert found.said == [['user: "q"', f"assistant: {text}"]]


@pytest.mark.parametrize(
    "record",
    [
        {"system_prompt": "s", "instruction": "q", "history": [["q", "a"]], "output": "a"},
        {"system": "s", "input": json.dumps([Q, A, Q]), "output": json.dumps(A)},
    ],
)
def test_a_plain_row_keeps_its_system_prompt_and_history(ingest, record):
    assert ingest(record).said == [["system: s", *["user: q", "assistant: a"] * 2]]


def test_only_a_models_blocks_run_together(ingest):
    blocks = [{"type": "text", "text": text} for text in "ab"]
    found = ingest({"system": blocks, "messages": [user(blocks), reply(blocks)]})
    assert found.said == [["system: a\nb", "user: a\nb", "assistant: ab"]]


def test_the_advice_on_capture_names_the_opt_ins(ingest):
    with pytest.raises(InputError, match=r"SEMCONV_STABILITY_OPT_IN.*ENABLE_GENAI_TRACING"):
        ingest(span("t", 1, None, None))


def test_a_range_sets_aside_the_rows_whose_time_it_cannot_read(ingest, tmp_path):
    times = ["3/4/2024 10:30", "45366", "20240315", "2024-03-15", "20250315"]
    rows = "".join(f"{time},Question {i}?,Yes.\n" for i, time in enumerate(times))
    (tmp_path / "log.csv").write_text(f"timestamp,prompt,completion\n{rows}")
    summary = ingest(tmp_path / "log.csv", since="2025-01-01").summary
    assert (summary["conversations"], summary["outside_range"]) == (1, 2)
    assert summary["reasons"] == {"bad_time": 2}
    written = [row["meta"].get("time", "")[:4] for row in ingest(tmp_path / "log.csv").rows]
    assert sorted(written) == ["", "", "2024", "2024", "2025"]


def test_a_trace_format_of_zero_is_set_aside(ingest, tmp_path):
    chat = '[{"role": "user", "content": "A?"}, {"role": "assistant", "content": "B."}]'
    rows = [f'{{"trace_format": {version}, "messages": {chat}}}\n' for version in (0, 1)]
    (tmp_path / "log.jsonl").write_text("".join(rows))
    assert ingest(tmp_path / "log.jsonl").summary["reasons"] == {"malformed": 1}


def test_feedback_is_picked_by_its_heading_and_a_wrong_name_is_refused(ingest, tmp_path):
    (table := tmp_path / "log.csv").write_text("prompt,completion,thumbs,QA Mark\nA?,B.,up,0.25")
    assert ingest(table, feedback="QA Mark").rows[0]["scores"]["feedback"] == 0.25
    with pytest.raises(InputError, match="no conversation has a score named 'mark'"):
        ingest(table, feedback="mark")
