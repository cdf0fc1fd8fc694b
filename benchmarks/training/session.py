"""examples/own_loop.py in this process and over loopback, step by step in turn."""

import argparse
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import stemloop as sl

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_loop.py"))


def measure(sessions: dict[str, sl.Session], steps: int, size: int) -> dict:
    tasks, held_out = sl.tasks(env="triage"), sl.tasks(env="triage", split="test")[: 10 * size]
    found = {
        name: {"before": EXAMPLE["pass_rate"](session, held_out), "rewards": [], "seconds": []}
        for name, session in sessions.items()
    }
    for i in range(steps):
        # The machine's speed drifts, so the two sides take turns, and turns at going first.
        for name in list(sessions)[:: 1 if i % 2 else -1]:
            began, lr = time.perf_counter(), 2e-4 * (1 - i / steps)
            reward = EXAMPLE["step"](sessions[name], tasks[i * size : (i + 1) * size], lr)
            found[name]["seconds"].append(round(time.perf_counter() - began, 2))
            found[name]["rewards"].append(round(reward, 4))
    for name, session in sessions.items():
        found[name]["after"] = EXAMPLE["pass_rate"](session, held_out)
    here, there = (sum(side["seconds"]) for side in found.values())
    return found | {"ratio": round(there / here, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--prompts", type=int, default=9)
    args = parser.parse_args()
    command = [sys.executable, "-m", "stemloop", "serve", "--train", "--port", "0", "--json"]
    with subprocess.Popen([*command, "--model", args.model], stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with sl.connect(url) as remote:  # the server would save a session left open
                sessions = {"in process": sl.session(args.model), "over HTTP": remote}
                print(json.dumps(measure(sessions, args.steps, args.prompts)))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
