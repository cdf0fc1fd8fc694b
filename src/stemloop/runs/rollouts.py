"""Reading a run's rollouts, and picking a few to show."""

from collections.abc import Callable, Iterator
from pathlib import Path

from stemloop.chat.json_text import loads
from stemloop.errors import check_version
from stemloop.records import TRACE_FORMAT, Json

PHASES = ("train", "eval")
SHAPE = {"messages": list, "turns": list, "start": int, "scores": dict, "meta": dict}


def rollout_file(run: Path, phase: str, step: int) -> Path:
    return run / "rollouts" / f"{phase}-{step:06}.jsonl"


def rollouts(file: Path, note: Callable[[str], object] = lambda _: None) -> Iterator[Json]:
    """A file's traces, one at a time. `note` hears of each line that is left out."""
    try:
        lines = file.open("rb")
    except FileNotFoundError:  # SFT keeps none, and a resume may just have removed it
        return
    with lines:
        for number, line in enumerate(lines, 1):
            if trace := _trace(line):
                check_version(trace.get("trace_format", 1), TRACE_FORMAT, file)
                yield trace
            elif line.strip():
                fault = "damaged" if line.endswith(b"\n") else "half written"
                note(f"rollouts/{file.name}, line {number} is {fault}, and is left out.")


def _trace(line: bytes) -> Json | None:
    try:
        row = loads(line)
    except ValueError:
        return None
    whole = isinstance(row, dict) and all(isinstance(row.get(k), t) for k, t in SHAPE.items())
    return row if whole else None


def samples(file: Path, count: int) -> list[Json]:
    """Traces spread evenly from the best reward to the worst, without their tokens."""
    rows: list[Json] = [{**row, "turns": []} for row in rollouts(file)]
    rows.sort(key=lambda row: (row.get("reward") is None, -(row.get("reward") or 0)))
    count = min(count, len(rows))
    return [rows[i * (len(rows) - 1) // max(count - 1, 1)] for i in range(count)]


def calls_of(message: Json) -> list[str]:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    return [f"{function['name']}({function['arguments']})" for function in functions]


def transcript(messages: list[Json]) -> str:
    said = ((m["role"], [m.get("content"), *calls_of(m)]) for m in messages)
    return "\n".join(f"{role}: {part}" for role, parts in said for part in parts if part)
