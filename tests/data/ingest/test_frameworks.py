"""What agent frameworks and tracing tools really write, in small fixtures of the same shape."""

import json

import pytest

from stemloop.errors import InputError

SCHEMA = {"type": "object", "properties": {"bike": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "check", "parameters": SCHEMA}}
CALL = {"id": "c1", "type": "function", "function": {"name": "check", "arguments": '{"bike":12}'}}
ASK = {"role": "user", "content": "Is 12 free?"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "free"}
ANSWER = {"role": "assistant", "content": "It is."}
STORY = ["user: Is 12 free?", "assistant: check({'bike': 12})", "tool: free", "assistant: It is."]
GOOD = {"messages": [{"role": "user", "content": "Hi"}, ANSWER]}


def observation(n, given, returned, parent=None, kind="GENERATION", **attributes):
    return {
        "id": f"o{n}",
        "type": kind,
        "parentObservationId": parent and f"o{parent}",
        "startTime": f"2026-03-01T10:00:0{n}Z",
        "input": given,
        "output": returned,
        "metadata": {"attributes": {k.replace("__", "."): v for k, v in attributes.items()}},
    }


def langfuse(*observations, **trace):
    return {"trace": {"id": "t"} | trace, "observations": list(observations)}


def span(n, attributes, parent=None, **more):
    """As the Python SDK prints one."""
    spelt = {k: v if isinstance(v, str) else json.dumps(v) for k, v in attributes.items()}
    ids = {"trace_id": "t", "span_id": f"s{n}", "parent_id": parent and f"s{parent}"}
    times = {"start_time": f"2026-03-01T10:00:0{n}Z", "end_time": f"2026-03-01T10:00:0{n}.5Z"}
    return ids | times | {"attributes": spelt} | more


VERCEL_CALL = {"toolCallId": "c1", "toolName": "check", "input": '{"bike":12}'}
VERCEL_TOOL = json.dumps({"type": "function", "name": "check", "inputSchema": SCHEMA})


@pytest.mark.parametrize(
    "output",
    [
        json.dumps([VERCEL_CALL]),
        [{"role": "assistant", "content": json.dumps([CALL]), "finish_reason": "tool_calls"}],
    ],
)
def test_calls_that_were_logged_as_text_are_calls(ingest, output):
    found = ingest(langfuse(observation(1, [ASK], output, ai__prompt__tools=[VERCEL_TOOL])))
    assert found.said == [STORY[:2]] and found.rows[0]["tools"] == [TOOL]


def test_a_call_in_the_history_may_have_the_role_tool(ingest):
    history = [ASK, {"role": "tool", "content": json.dumps([CALL])}, {**RESULT, "tool_call_id": ""}]
    assert ingest(langfuse(observation(1, history, [ANSWER]))).said == [STORY]


def test_a_list_that_the_model_wrote_stays_text(ingest):
    text = '[{"name": "check", "arguments": {"bike": 12}}]'
    assert ingest(langfuse(observation(1, [ASK], text))).said == [[STORY[0], f"assistant: {text}"]]


def vercel(output):
    call = {"type": "tool-call", **VERCEL_CALL, "input": {"bike": 12}}
    result = {"type": "tool-result", "toolCallId": "c1", "toolName": "check", "output": output}
    history = [ASK, {"role": "assistant", "content": [call]}, {"role": "tool", "content": [result]}]
    step = {"ai.operationId": "ai.generateText.doGenerate", "ai.prompt.tools": [VERCEL_TOOL]}
    whole = {"ai.operationId": "ai.generateText", "ai.prompt": {"prompt": ASK["content"]}}
    forced = {"ai.prompt.toolChoice": {"type": "tool", "toolName": "check"}}
    calling = {"ai.prompt.messages": [ASK], "ai.response.toolCalls": [VERCEL_CALL]}
    return [
        span(1, whole | {"ai.response.text": "It is."}),
        span(2, step | forced | calling, 1),
        span(3, step | {"ai.prompt.messages": history, "ai.response.text": "It is."}, 1),
    ]


def test_the_vercel_ai_sdks_own_attributes(ingest):
    found = ingest(*vercel({"type": "text", "value": "free"}))
    assert found.said == [STORY] and found.rows[0]["tools"] == [TOOL]
    known = found.rows[0]["messages"][1]["meta"]
    assert known["tool_choice"] == {"type": "function", "function": {"name": "check"}}
    assert known["seconds"] == 0.5


def test_calls_that_langfuse_leaves_out_of_its_output_are_found(ingest):
    own = {"operationId": "ai.streamText.doStream", "response.text": "Let me look."}
    own["response.toolCalls"] = json.dumps([VERCEL_CALL])
    seen = observation(1, [ASK], "Let me look.", **{f"ai.{key}": v for key, v in own.items()})
    assert ingest(langfuse(seen)).said == [[STORY[0], "assistant: Let me look.check({'bike': 12})"]]


def test_an_input_message_is_not_taken_for_a_missing_reply(ingest):
    listed = {
        f"llm.input_messages.{index}.message.{key}": value
        for index, message in enumerate((ASK, ANSWER))
        for key, value in message.items()
    }
    found = ingest(GOOD, span(1, listed | {"openinference.span.kind": "LLM"}))
    assert len(found.rows) == 1 and found.summary["reasons"] == {"no_reply": 1}


def test_calls_with_no_prompts_follow_each_other_under_an_absent_parent(ingest):
    model = {"gen_ai.operation.name": "call_llm"}
    calls = [{"tool.name": "check", "tool.args": "{}"}]
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "check"}
    found = ingest(
        span(1, model | {"gen_ai.input.messages": [ASK], "gen_ai.output": calls}, 9),
        span(2, tool | {"gen_ai.tool.args": {"bike": 12}, "gen_ai.output": "free"}, 8),
        span(3, model | {"gen_ai.output": "It is."}, 9),
    )
    assert found.said == [STORY]


def test_an_image_in_a_tools_result_is_not_text(ingest):
    found = ingest(*vercel({"type": "content", "value": [{"type": "media", "data": "AAAA"}]}))
    assert found.summary["reasons"] == {"not_text": 1} and found.rows[0]["status"] == "error"


def test_a_schema_on_the_outer_span_reaches_the_reply(ingest):
    step = {"ai.operationId": "ai.generateObject.doGenerate", "ai.prompt.messages": [ASK]}
    (row,) = ingest(
        span(1, {"ai.operationId": "ai.generateObject", "ai.schema": SCHEMA}),
        span(2, step | {"ai.response.object": '{"bike":12}'}, 1),
    ).rows
    assert row["messages"][1]["content"] == '{"bike":12}'
    assert row["messages"][1]["meta"]["response_format"]["json_schema"]["schema"] == SCHEMA


FLAT = "system: Be brief.\nuser: Is 12 free?"


def test_a_flattened_inner_span_gives_way_to_the_whole_outer_one(ingest):
    asked = [{"role": "system", "content": "Be brief."}, ASK]
    found = ingest(langfuse(observation(1, asked, CALLING), observation(2, FLAT, "None", 1)))
    assert found.said == [["system: Be brief.", *STORY[:2]]] and not found.aside


def test_a_flattened_opening_is_split(ingest):
    events = [
        {"name": "gen_ai.content.prompt", "attributes": {"gen_ai.prompt": FLAT}},
        {"name": "gen_ai.content.completion", "attributes": {"gen_ai.completion": "It is."}},
    ]
    found = ingest(span(1, {"gen_ai.operation.name": "chat"}, events=events))
    assert found.said == [["system: Be brief.", STORY[0], STORY[3]]]


@pytest.mark.parametrize(
    ("given", "returned"),
    [
        (FLAT, "None"),
        (f"{FLAT}\nassistant: None\ntool: free", "It is."),
        ([ASK], "ResponseFunctionToolCall(arguments='{}', call_id='c1', name='check')"),
        ([ASK], "<openai.Stream object at 0x7f3a>"),
    ],
)
def test_what_was_flattened_beyond_repair_is_set_aside(ingest, given, returned):
    found = ingest(GOOD, langfuse(observation(1, given, returned)))
    assert len(found.rows) == 1 and found.summary["reasons"] == {"flattened": 1}


def test_an_answer_whose_prompt_lost_the_calls_is_set_aside(ingest):
    printed = {"role": "assistant", "content": "ResponseFunctionToolCall(arguments='{}')"}
    calls = [
        span(n, {"gen_ai.input.messages": [ASK], "gen_ai.output.messages": [said]})
        for n, said in enumerate((printed, ANSWER))
    ]
    assert ingest(GOOD, *calls).summary["reasons"] == {"flattened": 2}


def test_a_wrapper_does_not_stand_in_for_several_lost_calls(ingest):
    lost = [observation(n, '[{"role": "us', ANSWER, 1) for n in (2, 3)]
    found = ingest(GOOD, langfuse(observation(1, [ASK], ANSWER), *lost))
    assert len(found.rows) == 1 and found.summary["reasons"] == {"cut_off": 2}


def test_printed_messages_give_way_to_the_attributes(ingest):
    seen = observation(1, {"messages": ["role='user' content='Is 12 free?'"]}, ANSWER)
    seen["metadata"]["attributes"] = {
        "openinference.span.kind": "LLM",
        **{f"llm.input_messages.0.message.{key}": value for key, value in ASK.items()},
    }
    assert ingest(langfuse(seen)).said == [[STORY[0], STORY[3]]]


PROMISE = observation(1, [ASK], "Let me look.")
LOST = observation(3, {"content": "role"}, CALLING)


@pytest.mark.parametrize(
    ("trace", "status"),
    [
        (langfuse(PROMISE, LOST), "error"),
        (langfuse(PROMISE, observation(3, None, ANSWER)), "error"),
        (langfuse(PROMISE, LOST, output="Let me look."), "ok"),
        (langfuse(PROMISE | {"startTime": "2026-03-01T11:00:00Z"}, LOST), "ok"),
        (
            langfuse(
                PROMISE, observation(2, "", "", kind="TOOL"), LOST | {"parentObservationId": "o2"}
            ),
            "ok",
        ),
    ],
)
def test_a_conversation_whose_next_call_was_lost_is_not_finished(ingest, trace, status):
    found = ingest(trace)
    assert [row["status"] for row in found.rows] == [status] and len(found.aside) == 1


def test_a_result_may_have_its_tools_name_as_its_role(ingest):
    history = [ASK, CALLING, {"role": "check", "content": "free"}]
    found = ingest(langfuse(observation(1, [ASK], CALLING), observation(2, history, ANSWER)))
    assert found.said == [STORY] and found.rows[0]["messages"][2]["tool_call_id"] == "c1"
    with pytest.raises(InputError, match="role"):
        ingest(langfuse(observation(1, [ASK, CALLING, {"role": "critic", "content": "x"}], ANSWER)))


def test_an_agents_listed_messages_are_steps_and_not_choices(ingest):
    steps = {
        "0.message.content.0": "Let me look.",
        "1.message.tool_calls.0.tool_call.id": "c1",
        "1.message.tool_calls.0.tool_call.function.name": "check",
        "1.message.tool_calls.0.tool_call.function.arguments": '{"bike":12}',
        "2.message.content.0": "It is.",
    }
    agent = {f"llm.output_messages.{key}": value for key, value in steps.items()}
    agent |= {"openinference.span.kind": "AGENT", "input.value": ASK["content"]}
    tool = {"openinference.span.kind": "TOOL", "tool.id": "c1", "tool.name": "check"}
    found = ingest(span(1, agent), span(2, tool | {"output.value": "free"}, 1))
    assert found.said == [[STORY[0], "assistant: Let me look.check({'bike': 12})", *STORY[2:]]]


def test_reasoning_in_dotnets_words(ingest):
    thought = {"type": "Microsoft.Extensions.AI.TextReasoningContent", "content": {"text": "Hm."}}
    reply = {"role": "assistant", "parts": [thought, {"type": "text", "content": "It is."}]}
    message = ingest(langfuse(observation(1, [ASK], [reply]))).rows[0]["messages"][1]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "It is.")


CHAT = {"gen_ai.input.messages": json.dumps([ASK]), "gen_ai.output.messages": json.dumps([ANSWER])}
NESTED = {"input_messages": [{"message": ASK}], "output_messages": [{"message": ANSWER}]}
START = 1_772_359_200


@pytest.mark.parametrize(
    "record",
    [
        {
            "traceID": "ab",
            "spanID": "cd",
            "startTime": START * 10**6,
            "duration": 250_000,
            "tags": [{"key": key, "type": "string", "value": v} for key, v in CHAT.items()],
        },
        {
            "spanContext": {"traceId": "t", "spanId": "s"},
            "startTime": [START, 0],
            "endTime": [START, 250_000_000],
            "attributes": CHAT,
        },
        {
            "context": {"trace_id": "t", "span_id": "s"},
            "span_kind": "LLM",
            "start_time": START,
            "end_time": START + 0.25,
            "attributes": {"llm": NESTED},
        },
        {
            "context.trace_id": "t",
            "context.span_id": "s",
            "span_kind": "LLM",
            "start_time": START,
            "end_time": START + 0.25,
            "attributes.llm.input_messages": [{f"message.{k}": v for k, v in ASK.items()}],
            "attributes.llm.output_messages": [{f"message.{k}": v for k, v in ANSWER.items()}],
        },
    ],
    ids=["jaeger", "javascript", "phoenix", "phoenix-table"],
)
def test_other_encodings_of_a_span(ingest, record):
    found = ingest(record)
    assert found.said == [[STORY[0], STORY[3]]]
    assert found.rows[0]["meta"]["time"] == "2026-03-01T10:00:00Z"
    assert found.rows[0]["messages"][1]["meta"]["seconds"] == 0.25


def serialized(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", kind], "kwargs": fields}


def run(n, kind, inputs, outputs, **more):
    ids = {"id": f"r{n}", "trace_id": "r1", "parent_run_id": "r1" if n > 1 else None}
    times = {"start_time": f"2026-03-01T10:00:0{n}", "end_time": f"2026-03-01T10:00:0{n}.5"}
    return ids | times | {"run_type": kind, "inputs": inputs, "outputs": outputs} | more


def runs():
    human = serialized("HumanMessage", content=ASK["content"])
    call = {"id": "c1", "name": "check", "args": {"bike": 12}, "type": "tool_call"}
    calling = serialized("AIMessage", content="", tool_calls=[call])
    result = serialized("ToolMessage", content="free", tool_call_id="c1")
    extra = {"invocation_params": {"tools": [TOOL]}, "metadata": {"thread_id": "chat-7"}}

    def llm(n, asked, reply):
        outputs = {"generations": [[{"text": "", "message": reply}]], "llm_output": {"id": f"x{n}"}}
        return run(n, "llm", {"messages": [asked]}, outputs, extra=extra, session_id="project")

    return [
        run(1, "chain", {"messages": [human]}, {"messages": [human, calling, result]}),
        llm(2, [human], calling),
        run(3, "tool", {"input": "{'bike': 12}"}, {"output": result}, name="check"),
        llm(4, [human, calling, result], serialized("AIMessage", content="It is.")),
    ]


def sent(listed):
    """As the SDK sends each run: when it starts, and when it ends."""
    late = ("outputs", "end_time")
    post = [{k: v for k, v in each.items() if k not in late} for each in listed]
    patch = [{k: each[k] for k in ("id", "trace_id", *late)} for each in listed]
    return {"post": post, "patch": patch}


@pytest.mark.parametrize(
    "records",
    [
        runs(),
        [{"runs": runs()}],
        [runs()[0] | {"child_runs": runs()[1:]}],
        [sent(runs())],
        [{"operation": how, **each} for how in ("patch", "post") for each in sent(runs())[how]],
    ],
    ids=["export", "page", "tree", "batch", "lines"],
)
def test_langsmiths_runs(ingest, records):
    found = ingest(*records)
    (row,) = found.rows
    assert found.said == [STORY] and row["tools"] == [TOOL] and not found.aside
    assert (row["meta"]["format"], row["meta"]["session"]) == ("langsmith", "chat-7")
    assert [row["messages"][3]["meta"][key] for key in ("id", "seconds")] == ["x4", 0.5]


def test_a_patch_may_name_its_run_only_in_its_dotted_order(ingest):
    name = "0" * 36
    post = {"id": name, "run_type": "llm", "inputs": {"messages": [ASK]}}
    patch = {"dotted_order": f"20260301T100000000000Z{name}", "outputs": ANSWER}
    assert ingest({"post": [post], "patch": [patch]}).said == [[STORY[0], STORY[3]]]


def test_a_root_run_alone_is_read_unless_it_has_more_input(ingest):
    asked = {"input": ASK["content"]}
    plain = run(1, "chain", asked, asked | {"output": "It is."})
    more = plain | {"id": "r9", "trace_id": "r9", "inputs": asked | {"chat_history": [ASK, ANSWER]}}
    found = ingest(plain, more)
    assert found.said == [[STORY[0], STORY[3]]] and len(found.aside) == 1


def test_a_log_with_fields_of_the_same_names_is_no_run(ingest):
    fields = {"id": "1", "run_id": "2", "key": "k", "score": 1, "run_type": "eval", "trace_id": "t"}
    assert ingest({"prompt": "q", "completion": "a"} | fields).said == [["user: q", "assistant: a"]]


def test_a_run_of_a_tool_is_a_result_and_no_conversation(ingest):
    assert ingest(*runs()[:3]).said == [STORY[:3]]
    found = ingest(GOOD, runs()[2])
    assert len(found.rows) == 1 and found.summary["reasons"] == {"no_model_call": 1}


def block(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)


ANTHROPIC = [
    {"type": "message_start", "message": {"type": "message", "role": "assistant", "content": []}},
    *block(0, {"type": "text", "text": ""}, {"text": "Let me"}, {"text": " look."}),
    *block(
        1,
        {"type": "tool_use", "id": "c1", "name": "check", "input": {}},
        {"partial_json": '{"bike"'},
        {"partial_json": ": 12}"},
    ),
    {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
    {"type": "message_stop"},
]
GEMINI_CALL = {"functionCall": {"name": "check", "args": {"bike": 12}}}
GEMINI = [
    {"candidates": [{"content": {"role": "model", "parts": [part]}} | end]}
    for part, end in (
        ({"text": "Let me"}, {}),
        ({"text": " look."}, {}),
        (GEMINI_CALL, {"finishReason": "MAX_TOKENS"}),
    )
]


@pytest.mark.parametrize("events", [ANTHROPIC, GEMINI])
def test_a_whole_stream_is_one_reply_and_a_broken_one_is_none(ingest, events):
    whole, broken = ({"request": {"messages": [ASK]}, "response": e} for e in (events, events[:-1]))
    found = ingest(whole, broken)
    assert found.said == [[STORY[0], "assistant: Let me look.check({'bike': 12})"]]
    assert found.rows[0]["status"] == "truncated" and found.summary["reasons"] == {"streamed": 1}


def test_a_stream_that_the_logger_gathered(ingest):
    choice = {"message": ANSWER, "finish_reason": {"delta": {}, "finish_reason": "length"}}
    outputs = {"object": "chat.completion.chunk", "choices": [choice]}
    found = ingest(run(1, "llm", {"messages": [ASK]}, outputs))
    assert found.said == [[STORY[0], STORY[3]]] and found.rows[0]["status"] == "truncated"
