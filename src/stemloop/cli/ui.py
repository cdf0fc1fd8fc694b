"""The commands that show runs: `dashboard` and `report`."""

from contextlib import suppress
from dataclasses import asdict

import stemloop
from stemloop.cli import flags
from stemloop.cli.flags import argument, option
from stemloop.cli.printing import output

FILES = {
    "page": "index.html",
    "curve": "reward.png",
    "curves": "curves.csv",
    "grades": "grades.csv",
}


def dashboard(
    folder: str = argument(
        "A run, a folder of runs, or a trace file. Default runs.", "DIR", default="runs"
    ),
    port: int = option("The port on localhost. Default 8501; 0 takes a free one.", default=8501),
    as_json: bool = flags.AS_JSON,
) -> None:
    """Browse runs, rollouts and evaluations while they train."""
    with output(as_json) as show, suppress(KeyboardInterrupt):

        def ready(url: str) -> None:
            show({"url": url}, f"the dashboard is at {url} (Ctrl-C stops it)")

        stemloop.dashboard(folder, port, on_ready=ready)


def report(
    run: str = argument("The folder of an sft or grpo run.", "DIR", default=...),
    as_json: bool = flags.AS_JSON,
) -> None:
    """Write an HTML report of a run. It goes to DIR/report, with curves, warnings and samples."""
    with output(as_json) as show:
        from stemloop.runs.health import format_finding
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
        show(result, "\n".join([*map(format_finding, found.findings), wrote]))
