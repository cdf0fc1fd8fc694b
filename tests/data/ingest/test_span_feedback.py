"""Feedback from a tracing tool reaches the reply that it is about, and no other."""

import json

import pytest

FUNCTION = {"name": "find", "arguments": "{}"}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "7"}
FORMAT = {"type": "json_object"}


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def call(name, asked, answered):
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    request = {"messages": asked, "response_format": FORMAT, "tool_choice": "auto"}
    response = {"id": name, "model": "m", "usage": usage, "choices": [{"message": answered}]}
    return {"request": request, "response": response}


CHAT = [
    user("One?"),
    reply("1"),
    user("Seven?"),
    CALL,
    RESULT,
    reply("8"),
    user("Ok?"),
    reply("Yes"),
]
# A session of three traces. Each call's span is named after its response.
TRACES = {
    "t1": [call("r1", CHAT[:1], CHAT[1])],
    "t2": [call("r3", CHAT[:3], CHAT[3]), call("r5", CHAT[:5], CHAT[5])],
    "t3": [call("r7", CHAT[:7], CHAT[7])],
}


def observation(trace, name, second, given=None, returned=None, kind="GENERATION", parent="root"):
    """As version 2 of Langfuse's API lists one."""
    return {
        "id": name,
        "traceId": trace,
        "type": kind,
        "parentObservationId": None if name == parent else parent,
        "startTime": f"2026-03-01T10:00:0{second}Z",
        "sessionId": "s",
        "userId": "ann",
        "input": json.dumps(given),
        "output": json.dumps(returned),
    }


def observations(traces=TRACES):
    return [
        observation(trace, name := c["response"]["id"], name[1], c["request"], c["response"])
        for trace, calls in traces.items()
        for c in calls
    ]


def score(name, value, kind="BOOLEAN", on=None, trace="t2", **more):
    """As version 3 lists one."""
    subject = {"kind": "observation", "id": on, "traceId": trace}
    subject = subject if on else {"kind": "trace", "id": trace}
    return {"name": name, "value": value, "dataType": kind, "subject": subject, **more}


def mlflow(trace, *assessments):
    spans = [
        {
            "trace_id": trace,
            "span_id": c["response"]["id"],
            "start_time_unix_nano": 10**18 + int(c["response"]["id"][1]) * 10**9,
            "attributes": {
                "mlflow.spanType": '"CHAT_MODEL"',
                "mlflow.spanInputs": json.dumps(c["request"]),
                "mlflow.spanOutputs": json.dumps(c["response"]),
            },
        }
        for c in TRACES[trace]
    ]
    return {"info": {"trace_id": trace, "assessments": assessments}, "data": {"spans": spans}}


def langsmith():
    for trace, calls in TRACES.items():
        yield {"id": trace, "trace_id": trace, "run_type": "chain"}
        for c in calls:
            name = c["response"]["id"]
            ids = {"id": name, "trace_id": trace, "parent_run_id": trace, "run_type": "llm"}
            start = f"2026-03-01T10:00:0{name[1]}"
            yield ids | {"start_time": start, "inputs": c["request"], "outputs": c["response"]}


def turns(row, key=None):
    known = {i: message.get("meta", {}) for i, message in enumerate(row["messages"])}
    return {i: meta[key] if key else meta for i, meta in known.items() if meta.get(key or "id")}


@pytest.mark.parametrize(
    "records",
    [
        [
            {"data": observations()},
            {
                "data": [
                    score("thumbs", False, comment="Off by one"),
                    score("output", "7", "CORRECTION"),
                ]
            },
        ],
        [
            mlflow("t1"),
            mlflow(
                "t2",
                {"assessment_name": "expected_response", "expectation": {"value": "7"}},
                {
                    "assessment_name": "thumbs",
                    "feedback": {"value": False},
                    "rationale": "Off by one",
                },
                {"assessment_name": "correct", "feedback": {"error": {"error_code": "TIMEOUT"}}},
            ),
            mlflow("t3"),
        ],
        [
            *langsmith(),
            {
                "run_id": "t2",
                "key": "thumbs",
                "score": 0,
                "comment": "Off by one",
                "correction": "7",
            },
        ],
    ],
    ids=["langfuse", "mlflow", "langsmith"],
)
def test_feedback_on_a_trace_is_the_same_as_on_its_last_logged_call(ingest, records):
    said = {"thumbs": False, "comment": "Off by one", "correction": "7"}
    calls = [c | said if c is TRACES["t2"][1] else c for each in TRACES.values() for c in each]
    (logged,), found = ingest(*calls).rows, ingest(*records)
    (row,) = found.rows
    for known in (*turns(row).values(), *turns(logged).values()):
        known.pop("info", None)  # each source's own fields
    assert turns(row) == turns(logged) and not found.aside
    assert turns(row, "scores") == {5: {"thumbs": 0, "feedback": 0}}
    assert turns(row, "correction") == {5: reply("7")}
    assert turns(row, "response_format") == dict.fromkeys((1, 3, 5, 7), FORMAT)


def test_a_score_on_an_observation_belongs_to_the_replies_beneath_it(ingest):
    seen = [*observations(), observation("t2", "root", 2, kind="AGENT")]
    scores = [score("tool_ok", True, on="r3"), score("tone", "curt", "CATEGORICAL", on="root")]
    (row,) = ingest(*seen, *scores, score("speed", 0.5, "NUMERIC", on="root")).rows
    assert turns(row, "scores") == {3: {"tool_ok": 1}, 5: {"speed": 0.5}}
    assert turns(row, "comments") == {5: ["tone: curt"]} and row["meta"]["session"] == "s"


def test_a_score_on_a_copy_of_a_call_reaches_its_reply(ingest):
    first, *rest = observations({"t2": TRACES["t2"]})
    inner = first | {"id": "inner", "parentObservationId": "r3"}
    copies = [first, inner, first | {"id": "twin"}]
    scores = [score(name, True, on=name) for name in ("r3", "inner", "twin")]
    (row,) = ingest(*copies, *rest, *scores).rows
    assert turns(row, "scores") == {3: {"r3": 1, "inner": 1, "twin": 1}}


def test_users_in_one_session_stay_apart(ingest):
    first, *rest = observations()
    assert len(ingest(first | {"userId": "bob"}, *rest).rows) == 2


TITLE = observation("t2", "title", 6, [user("Name this chat")], reply("Numbers"))
LOST = observation("t2", "lost", 6, {"content": "role"}, reply("Seven"))
CORRECTION = score("output", "7", "CORRECTION")


@pytest.mark.parametrize(
    "beside",
    [
        [observation("t2", "root", 2, None, {"answer": "8"}, "SPAN"), TITLE],
        [observation("t2", "root", 2, {"question": "Seven?"}, "8 [1]", "SPAN"), TITLE],
        [observation("t2", "tool", 4, kind="TOOL"), TITLE | {"parentObservationId": "tool"}],
    ],
    ids=["by output", "by input", "in a tool"],
)
def test_a_correction_goes_to_the_reply_that_the_user_saw(ingest, beside):
    main, helper = ingest(*observations({"t2": TRACES["t2"]}), *beside, CORRECTION).rows
    assert turns(main, "correction") == {5: reply("7")}
    assert not turns(helper, "correction") and not turns(helper, "scores")


@pytest.mark.parametrize(
    "records",
    [
        [TITLE, CORRECTION],
        [LOST, CORRECTION],
        [LOST, score("thumbs", True, on="lost")],
        [observation("t2", "search", 4, kind="RETRIEVER"), score("correct", False, on="search")],
        [score("thumbs", True, on="absent")],
        [score("thumbs", True, trace="absent")],
        [score("thumbs", True) | {"subject": {"kind": "session", "id": "s"}}],
        [score("thumbs", True) | {"subject": None}],
    ],
)
def test_feedback_is_set_aside_when_its_reply_is_not_known(ingest, records):
    found = ingest(*observations(), *records)
    assert found.summary["reasons"]["unpaired"] == 1
    assert not any(turns(row, "scores") or row["scores"] for row in found.rows)


def test_an_evaluation_may_name_a_response_in_its_trace_or_in_another(ingest):
    def event(trace, response):
        note = {"evaluation.name": response, "evaluation.score.value": 1, "response.id": response}
        attributes = {f"gen_ai.{key}": value for key, value in note.items()}
        events = [{"name": "gen_ai.evaluation.result", "attributes": attributes}]
        return {"trace_id": trace, "span_id": "judge", "attributes": {}, "events": events}

    (row,) = ingest(*observations(), event("t2", "r3"), event("t3", "r1")).rows
    assert turns(row, "scores") == {1: {"r1": 1}, 3: {"r3": 1}}
