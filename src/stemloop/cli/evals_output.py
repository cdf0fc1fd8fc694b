"""What `eval`, `gate` and `leaderboard` print."""

from collections.abc import Sequence

from stemloop.records import Json
from stemloop.utils.console import format_metrics, format_number

MAX_VALUES = 25  # of a slice's field
MAX_WORSE = 5


def eval_text(summary: Json) -> str:
    ranges = summary["intervals"]
    figures = [("reward", _ranged(summary["reward"], ranges["reward"]))]
    for name, value in summary["rewards"].items() if len(summary["rewards"]) > 1 else ():
        figures.append((f"  {name}", _ranged(value, ranges["rewards"][name])))
    figures.append(("pass rate", _ranged(summary["pass_rate"], ranges["pass_rate"], ".1%")))
    for name, sign in (("pass_at_k", "@"), ("pass_hat_k", "^")):
        for k, value in list(summary[name].items())[1:]:
            figures.append((f"pass{sign}{k}", _ranged(value, ranges[name][k], ".1%")))
    tokens, latency = summary["tokens"], summary["latency"]
    used = "{} in, {} out".format(
        *(format_number(tokens[k], ".0f") for k in ("prompt", "completion"))
    )
    waited = "{} s median, {} s p95".format(
        *(format_number(latency[k], ".2f") for k in ("p50", "p95"))
    )
    figures += [("tokens", f"{used} an episode"), ("latency", waited)]
    blocks = [f"{summary['tasks']} tasks  {format_metrics(summary)}", _table(figures)]
    for field, values in summary["slices"].items():
        largest = sorted(values, key=lambda value: -values[value]["n"])[:MAX_VALUES]
        rows = [(value, str(values[value]["n"]), *_scores(values[value])) for value in largest]
        rest = len(values) - len(largest)
        blocks.append(_table([(field, "n", "reward", "pass rate"), *sorted(rows)]))
        blocks[-1] += f"\nand {rest} more in summary.json" if rest else ""
    where = f"95% intervals, over {summary['clusters']} independent tasks or clusters"
    retry = "\nrepeat the command to retry the masked episodes" if summary["errors"] else ""
    return "\n\n".join([*blocks, f"{where}{retry}\nwrote {summary['config']['out']}"])


def gate_text(gate: Json) -> str:
    means = f"{gate['baseline']['mean']:.3f} -> {gate['candidate']['mean']:.3f}"
    lines = [
        f"{gate['verdict'].upper()}: {gate['metric']} {means}, "
        f"{_ranged(gate['difference'], gate['interval'], '+.3f')}",
        *(f"  {reason}" for reason in gate["reasons"]),
        f"pass rate {gate['baseline']['pass_rate']:.1%} -> {gate['candidate']['pass_rate']:.1%}",
        *(f"{side}: {side_name(gate[side])}" for side in ("baseline", "candidate")),
        f"{gate['n']} tasks in {gate['clusters']} clusters: "
        f"{gate['better']} better, {len(gate['worse'])} worse",
        *(
            f"  {task['task_id']}: {task['baseline']:.3f} -> {task['candidate']:.3f}"
            for task in gate["worse"][:MAX_WORSE]
        ),
    ]
    if gate["more_tasks"]:
        new = ", in new clusters," if gate["clusters"] < gate["n"] else ""
        lines.append(f"about {gate['more_tasks']:,} more tasks{new} would settle it")
    lines += [f"note: {note}" for note in gate["notes"]]
    rows = [
        (
            f"{s['field']}={s['value']}",
            _ranged(s["difference"], s["interval"], "+.3f"),
            s["verdict"],
        )
        for s in gate["slices"]
    ]
    return "\n".join([*lines, *([_table(rows)] if rows else []), f"wrote {gate['config']['out']}"])


def side_name(side: Json) -> str:
    """Of a verdict's candidate or baseline."""
    return str((side.get("model") or {}).get("name") or side.get("path"))


def leaderboard_text(ranking: Json) -> str:
    blocks = []
    for board in ranking["boards"]:
        rows = [("", "model", "reward", "pass rate", "ungraded", "tokens", "latency", "folder")]
        for row in board["rows"]:
            tokens, latency = row["tokens"] or {}, row["latency"] or {}
            name = str(row["model"]["name"] or "-")
            costs = (
                format_number(tokens.get("completion"), ".0f"),
                format_number(latency.get("p50"), ".2f"),
            )
            lead = str(row["rank"]), name if len(name) <= 32 else f"...{name[-29:]}"
            rows.append((*lead, *_scores(row), f"{1 - row['graded']:.0%}", *costs, row["path"]))
        data, grader = (board[key]["name"] or "unrecorded" for key in ("data", "grader"))
        blocks.append(f"tasks: {data}  grader: {grader}\n{_table(rows)}")
    notes = "95% intervals. Tokens: mean output of an episode. Latency: median seconds."
    apart = " Each board has its own tasks or grader." if len(blocks) > 1 else ""
    return "\n\n".join([*blocks, notes + apart])


def _scores(figures: Json) -> tuple[str, str]:
    ranges = figures["intervals"]
    reward = _ranged(figures["reward"], ranges["reward"])
    return reward, _ranged(figures["pass_rate"], ranges["pass_rate"], ".1%")


def _ranged(value: float | None, ends: Sequence[float] | None, form: str = ".3f") -> str:
    return format_number(value, form) + (f" [{ends[0]:{form}}, {ends[1]:{form}}]" if ends else "")


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Never wrapped or cut, so that a path can be copied."""
    cells = [[cell.replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
