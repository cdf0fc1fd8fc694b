"""What the commands print when they are done."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import yaml
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stemloop.formats.readers import read_rows
from stemloop.records import Json
from stemloop.runs.run_dir import Run
from stemloop.utils.console import escape_controls, format_number


def run_result(run: Run) -> Json:
    rows = run.metrics
    evals = [row for row in rows if row["phase"] == "eval"]
    return {
        "out": str(run.path),
        "model": str(run.model),
        "best": str(run.best) if run.best else None,
        "steps": rows[-1]["step"],
        "before": evals[0] if evals else None,
        "after": evals[-1] if evals else None,
    }


def run_text(run: Run) -> str:
    result = run_result(run)
    lines = [f"model: {result['model']}"]
    if not (before := result["before"]):
        return lines[0]
    after = result["after"]
    floor = after["best_constant"]
    columns = {"before": before, "after": after} | (
        {"best constant answer": floor} if floor else {}
    )
    table = Table(f"{after['n']} held-out tasks", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="right")
    if "teacher_kl" in after:
        table.add_row(
            "KL to teacher", *(format_number(c.get("teacher_kl")) for c in columns.values())
        )
    if after["rewards"]:
        table.add_row(
            "pass rate", *(format_number(c["pass_rate"], ".1%") for c in columns.values())
        )
        table.add_row("reward", *(format_number(c.get("reward")) for c in columns.values()))
    for name in after["rewards"]:
        table.add_row(
            Text(f"  {name}"), *(format_number(c["rewards"].get(name)) for c in columns.values())
        )
    for key, name in {"failed": "crashed a reward or tool", "errors": "masked"}.items():
        if before.get(key) or after.get(key):
            table.add_row(name, *(format_number(c.get(key), ".1%") for c in columns.values()))
    if floor and after["pass_rate"] <= floor["pass_rate"]:
        lines.insert(0, "The model does no better than one constant answer.")
    if result["best"]:
        lines.append(f"best checkpoint: {result['best']}")
    return "\n".join([rendered(table), *lines])


def sft_text(run: Run) -> str:
    result = run_result(run)
    lines = [f"model: {result['model']}"]
    if result["before"]:
        before, after = (format_number(result[key]["loss"]) for key in ("before", "after"))
        lines = [f"held-out loss: {before} before, {after} after", *lines]
    if result["best"]:
        lines.append(f"best checkpoint: {result['best']}")
    onward = f"{_command()} grpo --model {shlex.quote(str(run.path))} --env ... --out ..."
    return "\n".join([*lines, f"go on with: {onward}"])


def demo_text(run: Run) -> str:
    result = run_result(run)
    before, after = (
        [row.fields for row in read_rows(str(run.path / f"rollouts/eval-{row['step']:06}.jsonl"))]
        for row in (result["before"], result["after"])
    )
    # A fair sample: some that were learned, one that was right already, and one still wrong.
    kinds = {(False, True): 3, (True, True): 1, (False, False): 1, (True, False): 1}
    table = Table("customer", "before", "after", box=box.SIMPLE_HEAD, leading=1, pad_edge=False)
    for kind, count in kinds.items():
        pairs = [
            p for p in zip(before, after, strict=True) if (p[0]["passed"], p[1]["passed"]) == kind
        ]
        for old, new in pairs[:count]:
            table.add_row(Text(old["messages"][-2]["content"]), _reply(old), _reply(new))
    folder, command = shlex.quote(str(run.path)), _command()
    rows = [row for row in run.metrics if row["phase"] == "train"]
    flat, computed = (sum(row[key] for row in rows) for key in ("flat_tokens", "computed_tokens"))
    one_tool = result["after"]["best_constant"]["rewards"]["name_match"]
    return f"""{rendered(table)}
{run_text(run)}

Always calling one tool, with the right order number, would pass {one_tool:.1%}.
Sharing prefixes cut the training passes from {flat:,} tokens to {computed:,}.

What to try next:
  {command} eval --model {folder} --env triage --out runs/check
  {command} export --model {folder} --out merged
  {command} tasks --env triage --count 20 --out runs/tasks.jsonl  # rows to model yours on
  {command} grpo --model {folder} --env toolcall --data runs/tasks.jsonl --out runs/mine"""


def _command() -> str:
    """How to run Stemloop again: `make demo` does not put it on the path."""
    script = Path(sys.executable).with_name("stemloop")
    if shutil.which("stemloop") or not script.exists():
        return "stemloop"
    return shlex.quote(
        str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)
    )


def _reply(trace: Json) -> Text:
    last = trace["messages"][-1]
    calls = [
        f"{f['name']}({', '.join(f'{k}={v!r}' for k, v in json.loads(f['arguments']).items())})"
        for f in (call["function"] for call in last.get("tool_calls", []))
    ]
    text = " ".join([*last["content"].split(), *calls])
    shown = escape_controls(text if len(text) < 90 else text[:87] + "...")
    return Text(f"{'right' if trace['passed'] else 'wrong'}: {shown}")


def rendered(table: Table) -> str:
    console = Console(color_system=None, width=min(Console().width, 120))
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def conversion_text(result: Json) -> str:
    remarks = [f"dropped {key}: {why}" for key, why in result["dropped"].items()]
    remarks += [f"check: {note}" for note in result["notes"]]
    comments = [f"# {' '.join(remark.split())}" for remark in remarks]
    return "\n".join([yaml.safe_dump(result["config"], sort_keys=False), *comments]).rstrip()
