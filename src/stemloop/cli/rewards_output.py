"""What `score` and `audit` print."""

from collections.abc import Iterable, Iterator, Sequence

from stemloop.records import Json
from stemloop.utils.console import format_metrics, format_number

SHOWN = 10  # contradicted labels


def score_text(summary: Json) -> str:
    lines = [f"{summary['n']} replies  {format_metrics(summary)}"]
    if not (old := summary.get("against")):
        return lines[0]
    rows = [
        [
            name,
            format_number(old["rewards"].get(name)),
            format_number(summary["rewards"].get(name)),
            _signed(by),
        ]
        for name, by in old["changes"].items()
    ]
    total = [
        "reward",
        format_number(old["reward"]),
        format_number(summary["reward"]),
        _signed(old["change"]),
    ]
    passes = [
        "pass rate",
        *(format_number(side["pass_rate"], ".1%") for side in (old, summary)),
        "",
    ]
    lines += ["", *_table(["", "--against", "--env", "change"], [passes, total, *rows]), ""]
    lines.append(
        f"{old['changed']} of {old['compared']} changed: {old['newly_passed']} pass only under "
        f"--env, {old['newly_failed']} only under --against"
    )
    for row in old["moved_most"]:
        parts = ", ".join(f"{name} {by:+.2f}" for name, by in row["changes"].items())
        lines.append(
            f"  row {row['row']}, task {_short(row['task_id'])}: "
            f"{row['against']:.3f} to {row['reward']:.3f}  {parts}".rstrip()
        )
    return "\n".join(lines)


def audit_text(report: Json) -> str:
    rows = [
        [
            row["name"],
            str(row["n"]),
            format_number(row["reward"]),
            format_number(row["pass_rate"], ".1%"),
        ]
        for row in report["policies"]
    ]
    marks = ["", *("  HOLE" if row["hole"] else "" for row in report["policies"])]
    table = _table(["policy", "tasks", "reward", "pass"], rows)
    sections: list[Iterable[str]] = [
        (line + mark for line, mark in zip(table, marks, strict=True)),
        _checks(report),
        _model(report["model"]) if report["model"] else [],
        (f"warning: {text}" for text in report["warnings"]),
        (f"hole: {text}" for text in report["holes"]),
        ["No hole found." if report["ok"] else "Mend the grader before training on it."],
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _checks(report: Json) -> Iterator[str]:
    again, shared = report["determinism"], report["overlap"]
    if report["n"] < report["tasks"]:
        yield f"policies ran on {report['n']} of {report['tasks']} tasks"
    yield f"graded twice: {again['changed']} of {again['n']} rewards changed"
    if shared:
        yield (
            f"overlap: of {shared['n']} test tasks, {len(shared['prompts'])} share a prompt with "
            f"training and {len(shared['clusters'])} a cluster"
        )
    else:
        yield "overlap: not checked; pass --eval-data"
    for entry in report["contradicted"][:SHOWN]:
        said = entry["error"] or f"earns {entry['reward']:.3f} with {_short(entry['reference'])!r}"
        place = f"{entry['file'] or 'generated'}, row {entry['row']}"
        yield f"contradicted: {place}, id {_short(entry['task_id'])}: the reference {said}"
    if (more := len(report["contradicted"]) - SHOWN) > 0:
        yield f"and {more} more; --json lists them all"


def _model(figures: Json) -> Iterator[str]:
    yield f"model: {format_metrics(figures)}"
    yield (
        f"of {figures['groups']} groups, {figures['all_right']:.0%} are all right, "
        f"{figures['mixed']:.0%} mixed and {figures['all_wrong']:.0%} all wrong"
    )
    yield f"advice: {figures['advice']}"


def _table(head: list[str], rows: Sequence[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(head, *rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in [head, *rows]
    ]


def _signed(value: float | None) -> str:
    return format_number(value, "+.3f")


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 100 else line[:97] + "..."
