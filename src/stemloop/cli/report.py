"""The command that writes a run's report."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

import typer

from stemloop.cli.common import AsJson, output

FILES = {
    "page": "index.html",
    "curve": "reward.png",
    "curves": "curves.csv",
    "grades": "grades.csv",
}


def report(
    run: Annotated[str, typer.Argument(help="A run of sft or grpo.", metavar="DIR")],
    as_json: AsJson = False,
) -> None:
    """Write a run's curves, warnings and sample conversations into DIR/report."""
    with output(as_json) as show:
        from stemloop.runs.health import warning_text
        from stemloop.ui.report.report import write_report

        out, found = write_report(run)
        result = {
            "out": str(out),
            **{key: str(out / name) for key, name in FILES.items()},
            "state": found.state,
            "step": found.step,
            "warnings": [asdict(finding) for finding in found.findings],
        }
        wrote = f"wrote {result['page']}, and beside it reward.png, curves.csv and grades.csv"
        show(result, "\n".join([*map(warning_text, found.findings), wrote]))


COMMANDS: dict[str, Callable[..., None]] = {"report": report}
