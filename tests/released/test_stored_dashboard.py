"""The dashboard shows what commit 142eb38 stored."""

import json
import shutil
import subprocess
import sys

import pytest
import support
from playwright.sync_api import expect, sync_playwright
from released import project
from released.project import read_json, read_rows

pytestmark = pytest.mark.service


@pytest.fixture
def page(root):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        support.missing("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update"]
    command = [sys.executable, "-m", "stemloop", "dashboard", root, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, sync_playwright() as driver:
        try:
            page = driver.chromium.launch(executable_path=chromium, args=quiet).new_page()
            page.set_viewport_size({"width": 1400, "height": 1000})
            page.goto(json.loads(process.stdout.readline())["url"])
            yield page
        finally:
            process.terminate()


def shows(page, selector, *texts):
    found = page.locator(selector)
    for text in texts:
        found = found.filter(has_text=text)
    expect(found.first).to_be_visible(timeout=60_000)
    expect(page.locator('[data-test-script-state="notRunning"]')).to_be_attached(timeout=60_000)
    assert "damaged" not in page.get_by_test_id("stMain").inner_text()


def pick(page, label, text):
    page.get_by_role("combobox", name=label, exact=True).fill(text)
    page.get_by_role("option").filter(has_text=text).first.click()


def test_every_view_shows_the_stored_figures(page):
    for name in project.RUNS:
        rows = read_rows(f"runs/{name}/metrics.jsonl")
        last = [row for row in rows if row["phase"] == "train"][-1]
        state = "stopped" if name in project.UNFINISHED_RUNS else "finished"
        steps = f"{last['step']} / {project.RUNS[name]['steps']}"
        shows(page, f".runs tr:has(b:text-is('runs/{name}'))", state, steps)

    page.get_by_role("link", name="Rollouts").click()
    shows(page, "details.reply")
    pick(page, "Source", "runs/grpo-full")
    last = [row for row in read_rows("runs/grpo-full/metrics.jsonl") if row["phase"] == "train"][-1]
    shows(page, ".figures", f"{last['reward']:.3f}")

    page.get_by_role("link", name="Evaluation").click()
    shows(page, ".board")
    pick(page, "Tasks and grader", "rewards.py:shop")
    shows(
        page, ".board tr", "evals/tools", f"{read_json('evals/tools/summary.json')['reward']:.3f}"
    )
    pick(page, "Verdict", "evals/sft")
    gain = f"{read_json('evals/sft/gate.json')['difference']:+.3f}"
    shows(page, ".card:has([data-is=pass])", gain)

    page.get_by_role("link", name="Loop").click()
    shows(page, ".heading", "loops/rejected", "fail")
    pick(page, "Folder", "curated")
    tasks = read_json("curated/report.json")["tasks"]
    shows(page, ".reasons", f"{tasks['train']} train and {tasks['test']} test tasks")
    pick(page, "Model", "shop")
    shows(page, ".card", "shop@4", "staging", "runs/sft", gain)
