"""The demo task on Ray: two learner ranks, and an async sampler that is killed on the way."""

import argparse
import json
import tempfile
import time

import psutil

import stemloop as sl
from stemloop.recipes.demo import SETTINGS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SETTINGS["model"])
    parser.add_argument("--steps", type=int, default=SETTINGS["steps"])
    args, killed = parser.parse_args(), []

    def kill_the_sampler(row: dict) -> None:
        if row["step"] == args.steps // 3:
            for child in psutil.Process().children(recursive=True):
                if child.is_running() and "::SamplerReplica" in str(child.cmdline()):
                    child.kill()
                    killed.append(row["step"])

    began, backend = time.perf_counter(), {"kind": "ray", "workers": 2, "samplers": 1}
    with tempfile.TemporaryDirectory() as out:
        options = SETTINGS | vars(args) | {"max_staleness": 1, "backend": backend}
        rows = sl.grpo(**options, out=out, on_step=kill_the_sampler).metrics
    result = {
        "pass rates": {row["step"]: row["pass_rate"] for row in rows if row["phase"] == "eval"},
        "sampler killed after step": killed,
        "staleness": max(row.get("staleness", 0) for row in rows),
        "seconds": round(time.perf_counter() - began),
        "processes left": len(psutil.wait_procs(psutil.Process().children(True), timeout=30)[1]),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
