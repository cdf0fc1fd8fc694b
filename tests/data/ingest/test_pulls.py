import csv
import json
import re
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from azure.core.credentials import AccessToken

from stemloop.data.ingest import from_azure, from_mlflow
from stemloop.errors import InputError, StemloopError

WORKSPACE = "appinsights:00000000-0000-0000-0000-000000000000"
NOW = int(time.time())


class Signer:
    def get_token(self, *scopes, **options):
        return AccessToken("a-test-token", NOW + 3600)


def parts(role, content):
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": content}]}])


def stamp(ago):
    return datetime.fromtimestamp(NOW - ago, UTC).isoformat()


def dependency(name, ago, content=True):
    found = {"gen_ai.operation.name": "chat", "gen_ai.response.id": f"r{name}"}
    if content:
        found["gen_ai.input.messages"] = parts("user", f"ask {name}")
        found["gen_ai.output.messages"] = parts("assistant", f"say {name}")
    ids = {"OperationId": f"t{name}", "Id": f"s{name}", "ParentId": ""}
    return {"TimeGenerated": stamp(ago), **ids, "Success": True, "Properties": json.dumps(found)}


class Logs(BaseHTTPRequestHandler):
    """The query API, as far as the queries that ingest sends."""

    def do_POST(self):
        mock = self.server
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["query"]
        mock.asked.append(query)
        table = query.split()[0]
        if self.headers["Authorization"] != "Bearer a-test-token" or len(mock.asked) > mock.quota:
            return self.answer(403, {"error": {"code": "Forbidden", "message": "no access"}})
        if len(mock.asked) % 3 == 1:
            return self.answer(429, {"error": {"code": "ThrottledError", "message": "slow down"}})
        if table in mock.forbidden:
            return self.answer(403, {"error": {"code": "Forbidden", "message": "no access"}})
        if table not in mock.tables:
            inner = {
                "code": "SEM0100",
                "message": f"Failed to resolve table or column expression named '{table}'",
            }
            return self.answer(
                400,
                {"error": {"code": "BadArgumentError", "message": "invalid", "innererror": inner}},
            )
        low, high = map(datetime.fromisoformat, re.findall(r"datetime\((.*?)\)", query))
        time = query.split()[3]
        rows = [r for r in mock.tables[table] if low <= datetime.fromisoformat(r[time]) <= high]
        rows = sorted(rows, key=lambda r: r[time])[: int(re.search(r"top (\d+)", query)[1])]
        columns = [
            {"name": k, "type": "datetime" if k == time else "string"} for k in (rows or [{}])[0]
        ]
        sent = [list(row.values()) for row in rows[-mock.most :]]
        body = {"tables": [{"name": "PrimaryResult", "columns": columns, "rows": sent}]}
        if len(rows) > mock.most:
            body["error"] = {"code": "PartialError", "message": "too large", "details": []}
        return self.answer(200, body)

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if status == 429 and len(self.server.asked) > 1:  # the first comes without it
            self.send_header("Retry-After", "0.001")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def azure(ingest, monkeypatch):
    monkeypatch.setattr(from_azure, "PAGE_SIZE", 8)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Logs) as mock:
        mock.asked, mock.quota, mock.most, mock.forbidden = [], 10_000, 5, ()
        # Three rows to each second, so that pages end within a tie.
        mock.tables = {"AppDependencies": [dependency(n, 9000 - n // 3) for n in range(20)]}
        options = {"credential": Signer(), "azure_endpoint": f"http://127.0.0.1:{mock.server_port}"}
        mock.pull = lambda source=WORKSPACE, **more: ingest(source, **options | more)
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


def test_a_pull_outlasts_pages_partial_answers_and_throttling(azure):
    found = azure.pull()
    assert found.said == [[f"user: ask {n}", f"assistant: say {n}"] for n in range(20)]
    assert found.summary["pulled"] == 20 and found.summary["formats"] == {"appinsights": 20}
    assert azure.asked[0] == azure.asked[1] and "top 4 by" in azure.asked[2]


def test_a_repeat_adds_late_content_and_feedback_and_asks_only_for_the_overlap(azure):
    azure.tables["AppDependencies"].append(dependency("late", 600, content=False))
    assert azure.pull().summary["reasons"] == {"no_content": 1}
    content = {"InputMessages": parts("user", "a"), "OutputMessages": parts("assistant", "b")}
    ids = {"TimeGenerated": stamp(600), "Id": "x", "TraceId": "tlate", "SpanId": "slate"}
    note = {"evaluation.name": "user_feedback", "evaluation.score.value": "0", "response.id": "r3"}
    event = {"TimeGenerated": stamp(60), "Name": "gen_ai.evaluation.result", "OperationId": "o"}
    event["Properties"] = json.dumps({f"gen_ai.{key}": value for key, value in note.items()})
    azure.tables |= {
        "AppGenAIContent": [ids | content | {"SystemInstructions": "Help."}],
        "AppEvents": [event],
    }
    azure.asked.clear()
    found = azure.pull(overlap="1h")
    assert found.summary["pulled"] == 2 and len(found.rows) == 21 and not found.aside
    assert found.said[-1] == ["system: Help.", "user: a", "assistant: b"]
    assert found.rows[3]["scores"]["feedback"] == 0
    asked = [query for query in azure.asked if "GenAIContent" not in query]
    assert min(re.search(r"datetime\((.*?)\)", query)[1] for query in asked) > stamp(3700)
    again = azure.pull()
    assert again.summary["pulled"] == 0 and again.rows == found.rows


def routed(pointer, **more):
    """A span and its content on a resource, with content routing on."""
    keys = ("input.messages", "output.messages", "system_instructions", "tool.definitions")
    found = {f"gen_ai.{key}": pointer for key in keys} | {"gen_ai.operation.name": "chat"} | more
    ids = {"timestamp": stamp(9000), "operation_Id": "t"}
    span = ids | {"id": "s", "success": "True", "duration": "1500"}
    content = {"inputMessages": parts("user", "a"), "outputMessages": parts("assistant", "b")}
    content |= {"systemInstructions": "Help.", "toolDefinitions": "[]"}
    return span | {"customDimensions": json.dumps(found)}, ids | content


@pytest.mark.parametrize(
    ("pointer", "named", "ids"),
    [
        ("[see AppGenAIContent]", {}, {"id": "s"}),
        ('{"table": "AppGenAIContent"}', {}, {"id": "k", "spanId": "s"}),
        ("moved", {"_MS.GenAIContentId": "k"}, {"id": "k"}),
    ],
)
def test_a_pointer_is_replaced_by_its_content_and_is_never_text(ingest, pointer, named, ids):
    span, content = routed(pointer, **named)
    for rows in ((span, content | ids), (content | ids, span)):
        found = ingest(*rows)
        assert found.said == [["system: Help.", "user: a", "assistant: b"]] and not found.aside
        assert found.rows[0]["messages"][2]["meta"]["seconds"] == 1.5
    with pytest.raises(InputError, match="Privileged Monitoring Data Reader"):
        ingest(span)


def test_text_beside_a_copy_in_the_content_table_is_no_pointer(ingest):
    row = dependency("AppGenAIContent", 0)
    row["Properties"] = json.loads(row["Properties"]) | {"_MS.GenAIContentId": "k"}
    row["Properties"]["gen_ai.system_instructions"] = "Help."
    assert ingest(row).said[0][:2] == ["system: Help.", "user: ask AppGenAIContent"]


def test_an_evaluation_gets_its_own_explanation(ingest):
    rows = [dependency(1, 60)]
    for name in ("tone", "facts"):
        note = {"evaluation.name": name, "evaluation.score.value": 1}
        note = {f"gen_ai.{k}": v for k, v in (note | {"evaluation.explanation": "moved"}).items()}
        event = {"Name": "gen_ai.evaluation.result", "OperationId": "t1", "ParentId": "s1"}
        rows.append(event | {"Properties": note | {"_MS.GenAIContentId": name}})
    rows.append({"Id": "tone", "TraceId": "t1", "SpanId": "s1", "EvaluationExplanation": "Kind."})
    known = ingest(*rows).rows[0]["messages"][1]["meta"]
    assert (known["scores"], known["comments"]) == ({"tone": 1, "facts": 1}, ["tone: Kind."])


@pytest.mark.parametrize("forbidden", [(), ("genAIContent",)])
def test_a_resources_content_is_pulled_once_the_role_is_granted(azure, forbidden):
    span, content = routed("AppGenAIContent")
    azure.tables, azure.forbidden = {"dependencies": [span], "genAIContent": []}, forbidden
    resource = "appinsights:/subscriptions/s/resourceGroups/g/providers/p/components/app"
    with pytest.raises(InputError, match="Privileged Monitoring Data Reader"):
        azure.pull(resource, overlap="0s")
    azure.tables["genAIContent"], azure.forbidden = [content | {"id": "s"}], ()
    assert azure.pull(resource, overlap="0s").said == [["system: Help.", "user: a", "assistant: b"]]


def test_an_interrupted_pull_goes_on_and_a_range_can_be_widened(azure, tmp_path):
    azure.quota = 6
    with pytest.raises(StemloopError, match="no access"):
        azure.pull(since=stamp(8999), overlap="0s")
    assert not (tmp_path / "out/traces.jsonl").exists()
    azure.quota = 10_000
    found = azure.pull(since=stamp(8999), overlap="0s")
    assert len(found.rows) == 17 and 0 < found.summary["pulled"] < 17
    assert azure.pull(overlap="0s").summary["pulled"] == 3


def test_a_pull_that_cannot_be_complete_fails(azure):
    azure.most = 2
    with pytest.raises(StemloopError, match="exceed one answer"):
        azure.pull()


def test_a_newer_cursor_is_refused(azure, tmp_path):
    azure.pull()
    with closing(sqlite3.connect(tmp_path / "out/traces.pulled.sqlite")) as db:
        db.execute("pragma user_version = 2")
    with pytest.raises(InputError, match="newer Stemloop"):
        azure.pull()


def test_exports_of_the_portal_and_of_the_query_api(ingest, tmp_path):
    header = ["timestamp [UTC]", "id", "operation_Id", "operation_ParentId", "customDimensions"]
    cut = json.dumps({"gen_ai.prompt.0.content": "x" * 8192, "gen_ai.completion.0.content": "y"})
    rows = [
        ["2/1/2026, 5:14:09.123 PM", "s1", "t1", "", dependency(1, 0)["Properties"]],
        ["2/1/2026, 5:15:00.000 PM", "s2", "t2", "", cut],
    ]
    with (tmp_path / "query_data.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    table = {"tables": [{"columns": [{"name": name} for name in header], "rows": rows}]}
    for found in (ingest(tmp_path / "query_data.csv"), ingest(table)):
        assert found.said == [["user: ask 1", "assistant: say 1"]]
        assert found.rows[0]["meta"]["time"] == "2026-02-01T17:14:09.123000Z"
        assert found.summary["reasons"] == {"cut_off": 1}


# In a process of its own: MLflow's tracing is global.
AGENT = """
import sys, mlflow
mlflow.set_tracking_uri(sys.argv[1])
mlflow.set_experiment("ingest")
call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": "{}"}}
for name in sys.argv[2:]:
    chat = [{"role": "user", "content": name}, {"role": "assistant", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "c", "content": "7"}]
    chat += [{"role": "assistant", "content": "It is 7."}]
    with mlflow.start_span("agent", "AGENT") as root:
        mlflow.update_current_trace(metadata={"mlflow.trace.session": name})
        root.set_inputs({"messages": chat[:1]})
        root.set_outputs("It is 7.")
        for n in (1, 3):
            with mlflow.start_span("llm", "CHAT_MODEL") as span:
                span.set_inputs({"model": "m", "messages": chat[:n]})
                span.set_outputs({"choices": [{"message": chat[n]}]})
                tools = [{"type": "function", "function": {"name": "find"}}]
                mlflow.tracing.set_span_chat_tools(span, tools)
    mlflow.flush_trace_async_logging()
    ids = {"trace_id": root.trace_id}
    first = mlflow.log_feedback(**ids, name="correct", value="no", rationale="wrong")
    mlflow.override_feedback(**ids, assessment_id=first.assessment_id, value="yes")
    mlflow.log_expectation(**ids, name="answer", value={"n": 7})
    print(mlflow.get_trace(root.trace_id).to_json())
"""


@pytest.mark.service
def test_mlflow_traces_are_pulled_incrementally(ingest, mlflow_server, monkeypatch):
    def converse(*names):
        printed = subprocess.check_output([sys.executable, "-c", AGENT, mlflow_server, *names])
        return [json.loads(line) for line in printed.splitlines() if line.startswith(b"{")]

    def pull(**options):
        return ingest("mlflow:ingest", mlflow_uri=mlflow_server, **options)

    monkeypatch.setattr(from_mlflow, "PAGE_SIZE", 2)
    exported, found = ingest(*converse("a", "b", "c")), pull()
    story = ["assistant: find({})", "tool: 7", "assistant: It is 7."]
    assert found.said == exported.said == [[f"user: {name}", *story] for name in "abc"]
    for row in (found.rows[0], exported.rows[0]):
        assert row["scores"] == {"correct": 1} and row["tools"][0]["function"] == {"name": "find"}
        assert [row["meta"][k] for k in ("info", "session", "model")] == [
            {"answer": {"n": 7}},
            "a",
            "m",
        ]
    assert (found.summary["pulled"], pull().summary["pulled"]) == (3, 0)

    feedback = "import sys, mlflow; mlflow.set_tracking_uri(sys.argv[1]); "
    feedback += "mlflow.log_feedback(trace_id=sys.argv[2], name='user_feedback', value=False)"
    subprocess.run([sys.executable, "-c", feedback, mlflow_server, found.rows[1]["id"]], check=True)
    converse("d")
    assert pull(overlap="0s").summary["pulled"] == 1
    later = pull()
    assert later.summary["pulled"] == 1
    assert [row["scores"].get("feedback") for row in later.rows] == [None, 0, None, None]
    assert len(pull(until=later.rows[2]["meta"]["time"]).rows) == 2
    with pytest.raises(InputError, match="no experiment 'absent'"):
        ingest("mlflow:absent", mlflow_uri=mlflow_server)


def test_the_ids_of_cached_azure_rows_never_change():
    times = [datetime(2026, 3, 1, 10, 0, 0, micro, UTC) for micro in (0, 1500)]
    rows = [{"Time": time, "Ms": 1.5, "Ok": True, "Text": 'é"', "None": None} for time in times]
    assert list(map(from_azure._row_id, rows)) == [
        "056ce15d4834dff98dbd5a19",
        "0fbd74cde1515a4d27852bd0",
    ]
