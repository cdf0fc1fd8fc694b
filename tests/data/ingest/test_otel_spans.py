"""Fixtures come from the real OpenTelemetry SDK and its OTLP encoder."""

import json
from contextlib import contextmanager

import pytest
from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from stemloop.errors import InputError
from stemloop.formats.otlp import parse_export

PROTOBUF = "application/x-protobuf"
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "find", "parameters": SCHEMA}}
STORY = ["system: Help.", "user: Order 7?", "assistant: find({'id': 7})", "tool: sent"]
STORY.append("assistant: It was sent.")


def text(role, content, **more):
    return {"role": role, "parts": [{"type": "text", "content": content}], **more}


ASK, ANSWER = text("user", "Order 7?"), text("assistant", "It was sent.")
CALL = {
    "role": "assistant",
    "parts": [{"type": "tool_call", "id": "c1", "name": "find", "arguments": {"id": 7}}],
}
RESULT = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "sent"}]}


def chat(asked, answered, system="Help.", operation="chat", **more):
    values = {
        "input.messages": asked,
        "output.messages": answered,
        "system_instructions": system and [{"type": "text", "content": system}],
        "tool.definitions": [{"type": "function", **TOOL["function"]}],
    }
    spelt = {key: json.dumps(value) for key, value in values.items() if value}
    spelt |= {"operation.name": operation, "request.model": "m", "usage.input_tokens": 5}
    spelt |= {key.replace("__", "."): value for key, value in more.items()}
    return {f"gen_ai.{key}": value for key, value in spelt.items()}


class App:
    def __init__(self, **limits):
        self.spans, provider = (
            InMemorySpanExporter(),
            TracerProvider(span_limits=SpanLimits(**limits)),
        )
        provider.add_span_processor(SimpleSpanProcessor(self.spans))
        self.tracer = provider.get_tracer("app")

    @contextmanager
    def span(self, attributes=None):
        with self.tracer.start_as_current_span("span", attributes=attributes) as span:
            yield span

    def log(self, *each):
        for attributes in each:
            with self.span(attributes):
                pass

    def trace(self, *each):
        with self.span():
            self.log(*each)
        return self

    def body(self):
        return encode_spans(self.spans.get_finished_spans()[::-1]).SerializeToString()

    def export(self):
        return parse_export(self.body(), PROTOBUF)


@pytest.fixture
def app():
    return App()


@pytest.mark.parametrize("form", ["json", "protobuf", "framed", "console"])
def test_the_current_convention_in_each_encoding(ingest, app, form, tmp_path):
    app.trace(chat([ASK], [CALL]), chat([ASK, CALL, RESULT], [ANSWER]))
    body = app.body()
    content = {
        "json": json.dumps(app.export()).encode(),
        "protobuf": body * 2,
        "framed": (len(body).to_bytes(4) + body) * 2,
        "console": "\n".join(span.to_json() for span in app.spans.get_finished_spans()).encode(),
    }
    (tmp_path / "spans").write_bytes(content[form])
    found = ingest(tmp_path / "spans")
    (row,) = found.rows
    assert found.said == [STORY] and row["tools"] == [TOOL] and row["start"] == 2
    assert row["id"] == f"{app.spans.get_finished_spans()[0].context.trace_id:032x}"
    assert row["meta"]["usage"] == {"prompt_tokens": 10} and not found.aside


def test_a_request_body_becomes_otlp_json(app):
    export = app.trace(chat([ASK], [ANSWER])).export()
    inner, outer = app.spans.get_finished_spans()
    span = export["resourceSpans"][0]["scopeSpans"][0]["spans"][1]
    assert span["spanId"] == f"{inner.context.span_id:016x}"
    assert span["parentSpanId"] == f"{outer.context.span_id:016x}"
    assert parse_export(json.dumps(export).encode(), "application/json; charset=utf-8") == export
    wrong = [
        b"[]",
        b"{",
        b'{"resourceSpans": [1]}',
        b'{"resourceSpans": [{"scopeSpans": [{"spans": [{}]}]}]}',
    ]
    for body, kind in [
        *((b, "application/json") for b in wrong),
        (b"\xff\x01", PROTOBUF),
        (b"{}", "text/plain"),
    ]:
        with pytest.raises(ValueError, match=r"not an OTLP|not valid JSON|content type"):
            parse_export(body, kind)


def test_wrappers_and_second_instrumentations_add_nothing(ingest, app):
    with app.span(chat([ASK], [ANSWER], operation="invoke_agent")):
        for asked, answered in (([ASK], [CALL]), ([ASK, CALL, RESULT], [ANSWER])):
            with app.span(chat(asked, answered)):
                app.log(chat(asked, answered, system=None))
            app.log(chat(asked, answered))
    found = ingest(app.export())
    assert found.said == [STORY] and found.rows[0]["meta"]["usage"] == {"prompt_tokens": 10}


def test_spans_with_only_the_newest_message_are_strung_together(ingest, app):
    more = chat([text("user", "Thanks")], [text("assistant", "Bye")])
    app.trace(chat([ASK], [CALL]), chat([RESULT], [ANSWER]), more)
    assert ingest(app.export()).said == [[*STORY, "user: Thanks", "assistant: Bye"]]


def test_a_thread_is_followed_across_traces_and_separate_calls_are_not_joined(ingest, app):
    for question in ("a", "b", "b"):
        for thread in ({"conversation__id": "t1"}, {"conversation__id": "t2"}, {}):
            app.log(chat([text("user", question)], [text("assistant", "ok")], None, **thread))
    found = ingest(app.export())
    assert sorted(map(len, found.said)) == [2, 2, 2, 6, 6]
    assert {row["meta"].get("session") for row in found.rows} == {"t1", "t2", None}


def test_a_model_inside_a_tool_has_its_own_conversation(ingest, app):
    with app.span():
        app.log(chat([ASK], [CALL]))
        with app.span({"gen_ai.operation.name": "execute_tool"}):
            app.log(chat([text("user", "Look up 7")], [text("assistant", "sent")], "Search."))
        app.log(chat([ASK, CALL, RESULT], [ANSWER]))
    found = ingest(app.export())
    assert found.said == [STORY, ["system: Search.", "user: Look up 7", "assistant: sent"]]


def test_an_agent_alone_gets_its_calls_from_the_tools(ingest, app):
    tool = {"operation.name": "execute_tool", "tool.name": "find", "tool.call.result": "sent"}
    tool["tool.call.arguments"] = '{"id": 7}'
    with app.span(chat([ASK], [ANSWER], operation="invoke_agent")):
        app.log({f"gen_ai.{key}": value for key, value in tool.items()})
    assert ingest(app.export()).said == [STORY]


OLDER = [
    ("system.message", {"content": "Help."}),
    ("user.message", {"content": "Order 7?"}),
    (
        "assistant.message",
        {"tool_calls": [{"id": "c1", "function": {"name": "find", "arguments": '{"id":7}'}}]},
    ),
    ("tool.message", {"id": "c1", "content": "sent"}),
    ("choice", {"index": 0, "finish_reason": "length", "message": {"content": "It was sent."}}),
]


def test_the_older_events_on_a_span(ingest, app):
    with app.span({"gen_ai.system": "openai"}) as span:
        for name, body in OLDER:
            span.add_event(f"gen_ai.{name}", {"gen_ai.event.content": json.dumps(body)})
    found = ingest(app.export())
    assert found.said == [STORY] and found.rows[0]["status"] == "truncated"
    assert found.rows[0]["start"] == 4 and found.rows[0]["messages"][3]["tool_call_id"] == "c1"


def test_events_and_evaluations_in_a_file_of_logs(ingest, app, tmp_path):
    logs, provider = InMemoryLogRecordExporter(), LoggerProvider()
    provider.add_log_record_processor(SimpleLogRecordProcessor(logs))
    emit = provider.get_logger("app").emit
    with app.span(chat(None, None, None, response__id="r1")):
        for name, body in OLDER:
            emit(event_name=f"gen_ai.{name}", body=body)
    with app.span(chat(None, None, None)):
        details = {"gen_ai.input.messages": [ASK], "gen_ai.output.messages": [ANSWER]}
        emit(event_name="gen_ai.client.inference.operation.details", attributes=details)
    for response in ("r1", "absent"):
        note = {
            "evaluation.name": "thumbs",
            "evaluation.score.label": "down",
            "response.id": response,
        }
        emit(
            event_name="gen_ai.evaluation.result",
            attributes={f"gen_ai.{k}": v for k, v in note.items()},
        )
    (tmp_path / "logs.pb").write_bytes(encode_logs(logs.get_finished_logs()).SerializeToString())
    (tmp_path / "spans.pb").write_bytes(app.body())
    found = ingest(tmp_path)
    by_size = {
        len(said): (said, row["scores"]) for said, row in zip(found.said, found.rows, strict=True)
    }
    assert by_size == {5: (STORY, {"thumbs": 0, "feedback": 0}), 2: ([STORY[1], STORY[4]], {})}
    assert found.summary["reasons"] == {"unpaired": 1}


def inference(padding=0):
    found = {"llm.tools.0.tool.json_schema": json.dumps(TOOL)}
    messages = [
        {"role": "system", "content": "Help."},
        *[{"role": "user", "content": "Hello?"}] * padding,
        {
            "role": "user",
            "contents.0.message_content.type": "text",
            "contents.0.message_content.text": "Order 7?",
        },
        {
            "role": "assistant",
            "tool_calls.0.tool_call.function.name": "find",
            "tool_calls.0.tool_call.function.arguments": '{"id": 7}',
        },
        {"role": "tool", "content": "sent"},
    ]
    for index, message in enumerate(messages):
        found |= {f"llm.input_messages.{index}.message.{k}": v for k, v in message.items()}
    return found | {
        "llm.output_messages.0.message.role": "assistant",
        "llm.output_messages.0.message.content": "It was sent.",
        "openinference.span.kind": "LLM",
        "session.id": "s1",
    }


def test_openinference_and_a_span_that_overflowed_the_sdk(ingest, app):
    app.log(inference(), inference(padding=70))
    found = ingest(app.export())
    assert found.said == [STORY] and found.rows[0]["tools"] == [TOOL]
    assert (
        found.summary["formats"] == {"openinference": 1}
        and found.rows[0]["meta"]["session"] == "s1"
    )
    assert found.summary["reasons"] == {"cut_off": 1}


def test_cut_content_is_set_aside_and_never_bridged(ingest):
    app = App(max_span_attribute_length=400)
    app.trace(chat([text("user", "x" * 500)], [CALL]), chat([RESULT], [ANSWER]))
    found = ingest(app.trace(chat([ASK], [ANSWER])).export())
    assert len(found.rows) == 1 and found.summary["reasons"] == {"cut_off": 1, "no_history": 1}


def test_a_failed_call_is_an_error_unless_it_was_repeated(ingest, app):
    for repeated in (False, True):
        with app.span():
            with app.span(chat([ASK], None)) as span:
                span.set_status(StatusCode.ERROR, "429")
            app.log(*[chat([ASK], [ANSWER])] * repeated)
    rows = ingest(app.export()).rows
    assert {(r["status"], r["meta"].get("error"), len(r["messages"])) for r in rows} == {
        ("error", "429", 2),
        ("ok", None, 3),
    }


def test_choices_are_rows_of_their_own(ingest, app):
    app.log(chat([ASK], [ANSWER, text("assistant", "Lo", finish_reason="length")]))
    found = ingest(app.export())
    assert [
        (said[-1], row["status"]) for said, row in zip(found.said, found.rows, strict=True)
    ] == [(STORY[4], "ok"), ("assistant: Lo", "truncated")]


def test_no_content_says_how_to_capture_it_and_spares_the_last_output(ingest, app, tmp_path):
    ingest(App().trace(chat([ASK], [ANSWER])).export())
    with pytest.raises(InputError, match="OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"):
        ingest(app.trace(chat(None, None, None)).export())
    with pytest.raises(InputError, match="Turn capture on"):
        ingest(App().trace(chat([text("user", None)], [CALL], None)).export())
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["traces.jsonl"]
    assert "It was sent." in (tmp_path / "out/traces.jsonl").read_text()
