"""What `models` and `loop` print."""

from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from stemloop.cli.evals_output import side_name
from stemloop.cli.train_output import rendered
from stemloop.records import Json
from stemloop.utils.console import format_number


def models_text(found: Json, detailed: bool) -> str:
    if not found["models"]:
        return f"{found['registry']} has no models yet"
    table = Table("model", "aliases", "created", "evidence", box=box.SIMPLE_HEAD, pad_edge=False)
    for entry in found["models"]:
        for version in entry["versions"]:
            aliases = [name for name, at in entry["aliases"].items() if at == version["version"]]
            cells = [f"{entry['name']}@{version['version']}", ", ".join(aliases)]
            cells += [version["created"][:16].replace("T", " "), evidence(version["verdict"])]
            table.add_row(*map(Text, cells))
    return "\n".join([rendered(table), *(_details(found["models"][0]) if detailed else ())])


def evidence(verdict: Json | None) -> str:
    if verdict is None:
        return "forced"
    bounds = " to ".join(
        format_number(bound, "+.3f") for bound in verdict["interval"] or [None, None]
    )
    gain = f"{verdict['metric']} {format_number(verdict['difference'], '+.3f')} ({bounds})"
    text = f"{verdict['verdict']}: {gain} on {verdict['n']} tasks"
    rates = [verdict[side].get("pass_rate") for side in ("baseline", "candidate")]
    passes = "" if None in rates else ", pass rate {:.1%} -> {:.1%}".format(*rates)
    return f"{text}{passes}, against {side_name(verdict['baseline'])}"


def _details(entry: Json) -> Iterator[str]:
    for version in entry["versions"]:
        yield f"{entry['name']}@{version['version']}  {version['sha256'][:12]}"
        for run in version["lineage"]["runs"]:
            data = run["data"]
            yield f"  {run['kind']}, {run['step']} steps, in {run['path']}"
            yield f"    data    {data.get('version', data['sha256'])[:12]}  {data['name']}"
            if traces := data.get("traces"):
                yield f"    traces  {traces['sha256'][:12]}  {traces['name']}"
        yield f"  from {version['lineage']['origin']['name']}"
    yield "history"
    for event in entry["history"]:
        forced = " (forced)" if event.get("forced") else ""
        move = f"{event['previous'] or '-'} -> {event['version']}"
        yield f"  {event['time']}  {event['action']} {event['alias']}: {move}{forced}"


def loop_text(result: Json) -> str:
    lines = [f"{name:<9}{state}" for name, state in result["stages"].items()]
    if result["gate"]:
        lines += [evidence(result["gate"]), *result["gate"]["reasons"]]
        lines += [f"note: {note}" for note in result["gate"].get("notes", [])]
    lines += result["holes"]
    if result["outcome"] == "promoted":
        return "\n".join([*lines, f"promoted to {result['name']} as version {result['version']}"])
    if result["outcome"] == "withdrawn":
        lines.append("this model was promoted before, and has been rolled back or replaced since")
    return "\n".join([*lines, f"{result['name']} is unchanged"])
