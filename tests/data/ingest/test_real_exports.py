import gzip
import json
import random
import subprocess
import sys

import pytest

from stemloop.formats.sft_data import read_sft_data

# The start of each message, the first tool, and the scores.
EXPORTS = {
    "anyagent-OPENAI_trace.json": (
        [
            "system: Use the available tools to answer.",
            "user: Find what year it is",
            "assistant: get_current_time({'timezone': 'America/New_York'})",
            'tool: {\n  "timezone": "America/New_York",\n  "datetime": "2025-09-16T08:43',
            "assistant: write_file({'text': '2025'})",
            "tool: {}",
            'assistant: {"steps": [{"number": 1',
        ],
        [],
        {},
    ),
    "langfuse-langgraph-python-2025-08-22.trace.json": (
        [
            "user: Be helpful!",
            "user: Search the web for 'example' and summarize.",
            "assistant: Web-Search({'query': 'example'})",
            'tool: [{"url": "https://example.com"',
            'assistant: The search for "example" primarily leads',
        ],
        ["Web-Search"],
        {"hallucination": 0.1, "toxicity": 0},
    ),
    "langfuse-microsoft-agent-2025-12-17.trace.json": (
        [
            "system: You are a helpful assistant.",
            "user: What's the weather in Tokyo?",
            "assistant: get_weather({'location': 'Tokyo, Japan'})",
            "tool: The weather in Tokyo, Japan is stormy with a high of 23°C.",
            "assistant: Current conditions in Tokyo, Japan: stormy",
        ],
        ["get_weather"],
        {"correctness": 1, "hallucination": 0.9, "toxicity": 0},
    ),
    "langfuse-openai-agents-2025-09-30.trace.json": (
        [
            "system: You are a helpful agent.",
            "user: What's the weather in Tokyo?",
            "assistant: get_weather({'city': 'Tokyo'})",
            "tool: The weather in Tokyo is sunny.",
            "assistant: The weather in Tokyo is currently sunny.",
        ],
        ["get_weather"],
        {"hallucination": 0, "toxicity": 0.8},
    ),
    "langfuse-pydantic-ai-tools-2025-06-06.trace.json": (
        [
            "system: You are a helpful assistant that answers",
            "user: What is Langfuse?",
            "assistant: Langfuse is a tool designed",
        ],
        [],
        {"correct": 1.0},  # its correction changes nothing
    ),
    "otlp-tempo_export_with_batches.json": (
        [
            "system: # Helm AI Agent System Prompt",
            "user: list all helm releases",
            "assistant: helm_list_releases({})",
            "tool: NAME       \tNAMESPACE",
            "assistant: There are two Helm releases",
        ],
        ["helm_get_release"],
        {},
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_real_export_gives_its_one_conversation(ingest, public, name):
    found, (starts, tools, scores) = ingest(public / "traces" / name), EXPORTS[name]
    (row,), (said,) = found.rows, found.said
    assert [text[: len(start)] for text, start in zip(said, starts, strict=True)] == starts
    assert [tool["function"]["name"] for tool in row["tools"][:1]] == tools
    assert (row["scores"], row["start"], row["status"], found.aside) == (scores, 2, "ok", [])
    assert row["reward"] is None and {"model", "time", "usage"} <= row["meta"].keys()
    calls = [call["id"] for m in row["messages"] for call in m.get("tool_calls", [])]
    assert calls == [m["tool_call_id"] for m in row["messages"] if m["role"] == "tool"]


def test_the_output_trains_as_it_is_and_is_its_own_fixed_point(ingest, public, tmp_path):
    found = ingest([public / "traces"])
    tasks, _ = read_sft_data(found.summary["out"], last_only=False)
    assert [task.info["trained"] for task in tasks] == [[2, 4, 6], *[[2, 4]] * 3, [2], [2, 4]]
    assert ingest(*found.rows).rows == found.rows


def test_spans_may_be_shuffled_repeated_and_split_among_files(ingest, public, tmp_path):
    source = public / "traces/otlp-tempo_export_with_batches.json"
    (whole,) = ingest(source).rows
    scopes = [
        s
        for b in json.loads(source.read_text())["batches"]
        for s in b["instrumentationLibrarySpans"]
    ]
    spans = [span for scope in scopes for span in scope["spans"]]
    lines = [json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [s]}]}]}) for s in spans * 2]
    random.Random(0).shuffle(lines)
    (folder := tmp_path / "logs").mkdir()
    (folder / "a.jsonl").write_text("\r\n".join(lines[:90]), "utf-16")
    (folder / "a.jsonl.1.gz").write_bytes(gzip.compress("\n".join(lines[90:]).encode()))
    (row,) = ingest(folder).rows
    assert row | {"meta": row["meta"] | {"source": whole["meta"]["source"]}} == whole


def test_a_wrapper_alone_gives_the_same_calls(ingest, public):
    export = json.loads((public / "traces/otlp-tempo_export_with_batches.json").read_text())
    provider = ingest(export)
    for batch in export["batches"]:
        for scope in batch["instrumentationLibrarySpans"]:
            scope["spans"] = [span for span in scope["spans"] if span["name"] != "openai.chat"]
    wrapper = ingest(export)
    assert [wrapper.said[0][i] for i in (1, 2, 4)] == [provider.said[0][i] for i in (1, 2, 4)]
    assert wrapper.rows[0]["tools"][0] == provider.rows[0]["tools"][0]


def test_the_command_reads_a_pipe_and_imports_no_torch(tmp_path):
    row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "stemloop",
        "ingest",
        "-",
        "--out",
        "o.jsonl",
    ]
    piped = gzip.compress(json.dumps(row).encode() + b"\n{oops\n")
    done = subprocess.run(command, input=piped, cwd=tmp_path, capture_output=True, check=True)
    assert b"1 to o.jsonl (chat 1)" in done.stdout
    assert b"1 in o.set-aside.jsonl (unreadable 1)" in done.stdout
    assert b"stemloop.data.ingest" in done.stderr and b" torch" not in done.stderr
