import json
import random
from types import SimpleNamespace

import pytest

import stemloop as sl

FILES = ("train", "test", "train_tasks", "test_tasks", "dropped")
FILES += ("train_preferences", "test_preferences")
SCHEMA = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "amount": {"type": "number"}},
    "required": ["order"],
}


class Make:
    """Rows for tests."""

    tools = ({"type": "function", "function": {"name": "refund", "parameters": SCHEMA}},)

    @staticmethod
    def prose(seed, count=12):
        rng = random.Random(seed)
        return " ".join("".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(count))

    @staticmethod
    def call(arguments, name="refund", id="c1"):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": text}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    @staticmethod
    def result(content="ok", id="c1"):
        return {"role": "tool", "tool_call_id": id, "content": content}

    @staticmethod
    def chat(*turns, feedback=None, **fields):
        """Text is the user's after a reply, and else the assistant's."""
        messages = []
        for turn in turns:
            asks = not messages or messages[-1]["role"] in ("assistant", "system")
            text = {"role": "user" if asks else "assistant", "content": turn}
            messages.append(turn if isinstance(turn, dict) else text)
        scores = {} if feedback is None else {"scores": {"feedback": feedback}}
        return {"messages": messages} | scores | fields


@pytest.fixture
def make():
    return Make


@pytest.fixture
def curated(tmp_path):
    """Curate rows or a file, check what must always hold, and return all that was written."""

    def run(rows, **options):
        source, out = rows, tmp_path / "out"
        if isinstance(rows, list):
            source = tmp_path / "traces.jsonl"
            lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
            source.write_text("".join(line + "\n" for line in lines))
        report = sl.curate(source, out=out, **options)
        raw = {name: (out / f"{name}.jsonl").read_bytes() for name in FILES}
        got = SimpleNamespace(**{k: list(map(json.loads, v.splitlines())) for k, v in raw.items()})
        got.report, got.out, got.text = report, out, b"".join(raw.values()).decode()
        got.kept, got.tasks = got.train + got.test, got.train_tasks + got.test_tasks
        got.pairs = got.train_preferences + got.test_preferences
        got.learned = [
            message["content"] or message["tool_calls"][0]["function"]["name"]
            for row in got.kept
            for message in row["messages"]
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        got.why = {row.get("id"): row["reason"] for row in got.dropped}
        got.side = {r["id"]: s for s in FILES[:2] for r in vars(got)[s] + vars(got)[f"{s}_tasks"]}

        assert report == json.loads((out / "report.json").read_text())
        assert [report[name] for name in ("train", "test", "dropped", "kept")] == [
            len(rows) for rows in (got.train, got.test, got.dropped, got.kept)
        ]
        assert report["kept"] + report["dropped"] == report["read"]
        assert sum(report["reasons"].values()) == report["dropped"]
        assert sum(step["dropped"] for step in report["funnel"]) == report["dropped"]
        assert report["tasks"]["train"] + report["tasks"]["test"] == len(got.tasks)
        assert len({task["id"] for task in got.tasks}) == len(got.tasks)
        assert sum(report["turns"]["learned"].values()) == len(got.learned)
        assert sum(report["tasks"]["label_origins"].values()) == len(got.tasks)
        assert sum(report["preferences"].values()) == len(got.pairs)
        held = {row["cluster"] for row in got.test + got.test_tasks + got.test_preferences}
        trained = got.train + got.train_tasks + got.train_preferences
        assert held.isdisjoint(row["cluster"] for row in trained)
        return got

    return run
