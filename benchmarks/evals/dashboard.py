"""How long the dashboard takes, in Chromium, to open a large run and to change step.

The run holds scripted retail episodes of several turns, with as many token ids as a model's.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from playwright.sync_api import sync_playwright

import stemloop
from stemloop.runs.run_dir import RunWriter
from stemloop.train.config import GrpoConfig
from stemloop.utils import files

GROUP, CHARS_PER_TOKEN = 8, 3.3
QUIET = ["--disable-background-networking", "--disable-component-update"]


def with_turns(row: dict, rng: random.Random, ids: list[int]) -> dict:
    """Each turn has its whole prompt, as in a real run."""
    turns, length = [], len(json.dumps(row["tools"]))
    for message in row["messages"]:
        size = len(message["content"] or "") + len(json.dumps(message.get("tool_calls", "")))
        if message["role"] == "assistant":
            n = round(size / CHARS_PER_TOKEN)
            turn = {"prompt": ids[: round(length / CHARS_PER_TOKEN)], "tokens": ids[:n]}
            turn["logprobs"] = [round(-rng.random(), 6) for _ in range(n)]
            turns.append(turn | {"finish": "stop", "version": 0, "versions": [0] * n})
        length += size
    return row | {"turns": turns}


def make_run(folder: Path, rollouts: int, prompts: int, tasks: int) -> None:
    rng, data, run = random.Random(0), folder / "tasks.jsonl", folder / "runs" / "large"
    ids, kinds = [int(49152 ** rng.random()) for _ in range(20_000)], []
    for mistakes in (1.0, 0.0):
        log = folder / "traces.jsonl"
        stemloop.tasks(env="retail", count=tasks, out=data, traces=log, mistakes=mistakes)
        rows = [with_turns(json.loads(line), rng, ids) for line in log.read_text().splitlines()]
        kinds.append([(row["reward"], files.to_json(row) + "\n") for row in rows])
    steps = -(-rollouts // (prompts * GROUP))
    config = GrpoConfig(model="none", env="retail", data=str(data), out=str(run), steps=steps)
    run.mkdir(parents=True)
    RunWriter(run, "grpo").begin(config.model_dump(), {"model": {"name": "none"}}, {}, "")
    for step in range(1, steps + 1):
        chosen = [task for task in rng.sample(range(tasks), prompts) for _ in range(GROUP)]
        played = [kinds[rng.random() < 0.3 + 0.6 * step / steps][task] for task in chosen]
        files.write_text(run / "rollouts" / f"train-{step:06}.jsonl", (line for _, line in played))
        row = {"step": step, "phase": "train", "n": len(played)}
        row |= {"reward": fmean(reward for reward, _ in played)}
        row |= {name: rng.random() for name in ("pass_rate", "loss", "grad_norm", "entropy")}
        files.append_jsonl(run / "metrics.jsonl", row)


def measure(url: str, run: Path, steps: int) -> dict[str, float]:
    def timed(action, *shown: str) -> float:
        start = time.perf_counter()
        action()
        for selector in shown:
            page.wait_for_selector(selector)
        page.wait_for_selector('[data-test-script-state="notRunning"]')
        return time.perf_counter() - start

    def figures(step: int) -> str:
        return f'.figures:has-text("{rewards[step]:.3f}")'

    rewards = {row["step"]: row["reward"] for row in stemloop.Run(run).metrics}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 950})
        page.set_default_timeout(120_000)
        page.request.get(f"{url}/_stcore/health")
        result = {"open": timed(lambda: page.goto(url), "table.runs", ".vega-embed .marks")}
        link = page.get_by_role("link", name="Rollouts")
        result["open rollouts"] = timed(link.click, figures(steps), "details.reply")
        back = page.locator('[class*="st-key-previous-step"] button')
        changes = [timed(back.click, figures(s)) for s in range(steps - 1, 0, -1)[:10]]
        result |= {"change step, median": median(changes), "change step, slowest": max(changes)}
        history = page.get_by_text("Early and late")
        result["find a task in all steps"] = timed(history.click, ".card.side, .note")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100_000)
    parser.add_argument("--prompts", type=int, default=64, help=f"a step's groups of {GROUP}")
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the run for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = (folder := args.keep or Path(scratch)).absolute() / "runs" / "large"
        if not run.exists():
            make_run(folder.absolute(), args.rollouts, args.prompts, args.tasks)
        rows = stemloop.Run(run).metrics
        size = sum(file.stat().st_size for file in (run / "rollouts").iterdir())
        print(f"{sum(row['n'] for row in rows):,} rollouts, {len(rows)} steps, {size / 1e9:.2f} GB")
        command = [sys.executable, "-m", "stemloop", "dashboard", run.parent, "--port=0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                result = measure(json.loads(server.stdout.readline())["url"], run, len(rows))
            finally:
                server.terminate()
    for name, seconds in result.items():
        print(f"{name:26}{seconds:6.2f} s")
    print("Targets: 3 s to open, 1 s to change step.")


if __name__ == "__main__":
    main()
