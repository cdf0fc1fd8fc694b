"""The sides of a comparison: this checkout, another checkout as a baseline, and TRL."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ["auto", "float32", "bfloat16"]


def source_folder(text: str) -> Path:
    if not Path(text, "stemloop/__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not the src folder of a checkout")
    return Path(text).resolve()


def add_baseline(parser: argparse.ArgumentParser) -> None:
    about = "another checkout's src folder, to run as one more side, with its own defaults"
    parser.add_argument("--baseline", type=source_folder, metavar="PATH", help=about)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_baseline(parser)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="for this checkout")
    parser.add_argument("--json", type=Path, help="also write all figures here")


def backend(side: str, dtype: str, device: str = "cpu") -> dict:
    return {"device": device, "dtype": "auto" if side == "baseline" else dtype}


@contextmanager
def importing_from(source: Path | None) -> Iterator[None]:
    """Processes that are spawned in this block inherit `sys.path`, and so import that Stemloop."""
    before = sys.path[:]
    sys.path[:0] = [str(source)] if source else []
    try:
        yield
    finally:
        sys.path[:] = before


def ms_per_token(figures: dict) -> float:
    return 1000 * sum(figures["seconds"]) / sum(figures["sampled_tokens"])


def show(results: dict[str, dict]) -> None:
    """A row for each "workload/side". The last column compares times per sampled token."""
    names = "run | median s | range s | sample + update s | sampled tokens | ms a token | peak GB"
    print(f"| {names} | over Stemloop's |\n{'|---' * 8}|")
    for name, own in results.items():
        seconds, ours = own["seconds"], results.get(f"{name.partition('/')[0]}/stemloop")
        parts = [own[key] for key in ("sample_seconds", "update_seconds") if key in own]
        split = " + ".join(f"{median(part):.1f}" for part in parts) or "-"
        ratio = f"{ms_per_token(own) / ms_per_token(ours):.2f}x" if ours else "-"
        print(
            f"| {name} | {median(seconds):.1f} | {min(seconds):.1f}-{max(seconds):.1f} | {split} "
            f"| {mean(own['sampled_tokens']):.0f} | {ms_per_token(own):.2f} "
            f"| {own['peak_gb']:.2f} | {ratio} |"
        )


def step_figures(rows: list[dict]) -> dict:
    """The columns of a GRPO run's metrics."""
    names = ("sample_seconds", "update_seconds", "sampled_tokens", "computed_tokens")
    columns = {name: [row[name] for row in rows] for name in names}
    return {"seconds": [row["step_seconds"] for row in rows], **columns}
