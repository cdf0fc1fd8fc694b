"""Run the CUDA tests and then the GPU benchmark, without installing anything. See docs/gpus.md."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".gpu-wheels" / f"{sys.version_info.major}.{sys.version_info.minor}"
TESTS_SHARE = 0.4  # of the time, so that slow tests can't cost the benchmark its turn
GRACE = 10  # seconds for an interrupted command to report
CUDA_CHECK = "import sys, torch; sys.exit(not torch.cuda.is_available() and 'no CUDA device')"


def unpack(folder: Path) -> None:
    """The wheels, and Stemloop's own metadata, from which a run records its version."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    source = (ROOT / "src/stemloop/__init__.py").read_text("utf-8")
    (version,) = re.findall(r'__version__ = "(.+)"', source)
    (info := folder / f"stemloop-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: stemloop\nVersion: {version}\n")


def run(arguments: list, variables: dict[str, str], deadline: float) -> bool:
    """Whether Python succeeded in time. Its children end with it, and so free the GPU."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True)
    try:
        return process.wait(deadline - GRACE - time.monotonic()) == 0
    except subprocess.TimeoutExpired:
        print("\nOut of time; --minutes gives more.", flush=True)
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the benchmark.")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu", help="for the results")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for both together")
    parser.add_argument("--only", choices=["tests", "benchmark"])
    args, rest = parser.parse_known_args()
    start, seconds, out = time.monotonic(), 60 * args.minutes, args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    if WHEELS.parent.exists() and not WHEELS.exists():
        print(f"No wheels are for Python {WHEELS.name}; using its own packages.", flush=True)
    with tempfile.TemporaryDirectory() as unpacked:
        unpack(Path(unpacked))
        path = filter(None, [str(ROOT / "src"), unpacked, os.environ.get("PYTHONPATH")])
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        if "--tiny" not in rest and not run(["-c", CUDA_CHECK], variables, start + seconds):
            sys.exit(1)
        passed = {}
        if args.only != "benchmark":
            tests = "-m pytest tests/backends/test_cuda.py -q --tb short --durations 5"
            parallel = "-p xdist.plugin -n logical --maxprocesses 12 --dist worksteal"
            alone = {
                "OMP_NUM_THREADS": "1",
                "TORCHINDUCTOR_COMPILE_THREADS": "1",
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's may not suit our pytest
            }
            command = [*tests.split(), *parallel.split(), "--junitxml", out / "tests.xml"]
            deadline = start + seconds * (1 if args.only else TESTS_SHARE)
            passed["tests"] = run(command, variables | alone, deadline)
        if args.only != "tests":
            command = ["-m", "benchmarks.training.gpu", "--json", out / "benchmark.json", *rest]
            passed["benchmark"] = run(command, variables, start + seconds)
    print(f"\nThat took {time.monotonic() - start:.0f} s. The results are in {out}.")
    if failed := [name for name, ok in passed.items() if not ok]:
        sys.exit(f"Failed: the {' and the '.join(failed)}.")


if __name__ == "__main__":
    main()
