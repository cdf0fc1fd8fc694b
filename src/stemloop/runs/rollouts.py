"""Reading a run's rollouts, and picking a few to show."""

from collections.abc import Callable, Iterator
from pathlib import Path

from stemloop.chat.json_text import loads
from stemloop.errors import check_version
from stemloop.records import TRACE_FORMAT, Json

PHASES = ("train", "eval")
REQUIRED_FIELDS = {"messages": list, "turns": list, "start": int, "scores": dict, "meta": dict}


def rollout_file(run: Path, phase: str, step: int) -> Path:
    return run / "rollouts" / f"{phase}-{step:06}.jsonl"


def read_rollouts(file: Path, on_skip: Callable[[str], object] = lambda _: None) -> Iterator[Json]:
    """Yield a file's traces. `on_skip` is called with a message for each unreadable line."""
    try:
        lines = file.open("rb")
    except FileNotFoundError:  # SFT keeps none, and a resume may just have removed it
        return
    with lines:
        for number, line in enumerate(lines, 1):
            if trace := _parse_trace(line):
                check_version(trace.get("trace_format", 1), TRACE_FORMAT, file)
                yield trace
            elif line.strip():
                fault = "damaged" if line.endswith(b"\n") else "half written"
                on_skip(f"rollouts/{file.name}, line {number} is {fault}, and is left out.")


def _parse_trace(line: bytes) -> Json | None:
    try:
        row = loads(line)
    except ValueError:
        return None
    fields = REQUIRED_FIELDS.items()
    is_trace = isinstance(row, dict) and all(isinstance(row.get(k), t) for k, t in fields)
    return row if is_trace else None


def pick_samples(file: Path, count: int) -> list[Json]:
    """Traces spread evenly from the best reward to the worst, without their tokens."""
    rows: list[Json] = [{**row, "turns": []} for row in read_rollouts(file)]
    rows.sort(key=lambda row: (row.get("reward") is None, -(row.get("reward") or 0)))
    count = min(count, len(rows))
    return [rows[i * (len(rows) - 1) // max(count - 1, 1)] for i in range(count)]


def format_tool_calls(message: Json) -> list[str]:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    return [f"{function['name']}({function['arguments']})" for function in functions]


def format_transcript(messages: list[Json]) -> str:
    turns = ((m["role"], [m.get("content"), *format_tool_calls(m)]) for m in messages)
    return "\n".join(f"{role}: {part}" for role, parts in turns for part in parts if part)
