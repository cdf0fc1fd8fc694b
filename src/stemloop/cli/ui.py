"""The commands that show runs: `dashboard` and `report`."""

from contextlib import suppress
from dataclasses import asdict

import stemloop
from stemloop.cli.flags import argument, option
from stemloop.cli.printing import Output, Printer


def dashboard(
    printer: Printer,
    folder: str = argument(
        "A run, a folder of runs, or a trace file. Default runs.", "DIR", default="runs"
    ),
    port: int = option("The port on localhost. Default 8501; 0 takes a free one.", default=8501),
) -> None:
    """Browse runs, rollouts and evaluations while they train."""

    def ready(url: str) -> None:
        printer.show({"url": url}, f"the dashboard is at {url} (Ctrl-C stops it)")

    with suppress(KeyboardInterrupt):
        stemloop.dashboard(folder, port, on_ready=ready)


def report(
    run: str = argument("The folder of an sft or grpo run.", "DIR", default=...),
) -> Output:
    """Write an HTML report of a run. It goes to DIR/report, with curves, warnings and samples."""
    from stemloop.runs.health import format_finding
    from stemloop.ui.readers.run_status import read_status

    out = stemloop.report(run)
    found = read_status(out.parent)
    result = {
        "out": str(out),
        "page": str(out / "index.html"),
        "curve": str(out / "reward.png"),
        "curves": str(out / "curves.csv"),
        "grades": str(out / "grades.csv"),
        "state": found.state,
        "step": found.step,
        "warnings": [asdict(finding) for finding in found.findings],
    }
    wrote = f"wrote {result['page']}, and beside it reward.png, curves.csv and grades.csv"
    return Output(result, "\n".join([*map(format_finding, found.findings), wrote]))
