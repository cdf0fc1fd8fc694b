import csv
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from support import ROOT, missing, noise, read_jsonl, write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.runs.outputs import locked
from stemloop.ui.curves import build_panels
from stemloop.ui.report import page

PNG = b"\x89PNG\r\n\x1a\n"
SECRET = "sk-0123456789abcdefghij"
MARKUP = '<img src="http://127.0.0.1:9/a"><script>document.title="x"</script>![a](b) [c](d)'
FORMULAS = ["=1+1", "+1", "-1+A1", "@SUM(A1)", " \t=1", "a\r=2", "a;=1", '"=1']
PART = r"=$\nope{$<b>"


def graded(task, trace):
    return {PART: noise(task, trace), "_minus": -1.0}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows = [{"id": text, "prompt": f"{MARKUP} {SECRET} {i}"} for i, text in enumerate(FORMULAS)]
    data = write_jsonl(folder / "tasks.jsonl", rows)
    sizes = {"steps": 3, "prompts_per_step": 6, "group_size": 2, "max_new_tokens": 2}
    return sl.grpo(model=tiny(), env=graded, data=data, eval_data=data, out=folder / "run", **sizes)


@pytest.fixture
def run(trained, tmp_path):
    return sl.Run(shutil.copytree(trained.path, tmp_path / "run"))


@pytest.fixture
def quick(monkeypatch):
    """Without the page's pictures, which take a second or two."""
    monkeypatch.setattr(page, "draw", lambda *_: b"")


def table(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed((folder / "index.html").read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_has_it_all_and_text_stays_text(run, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", SECRET)
    result = json.loads(CliRunner().invoke(app, ["report", str(run.path), "--json"]).stdout)
    out = run.path / "report"
    assert (result["out"], result["state"]) == (str(out), "finished")
    assert [warning["code"] for warning in result["warnings"]] == ["truncation"]
    shown = Page(out)
    assert MARKUP in shown.text and PART in shown.text and SECRET not in shown.text
    assert result["warnings"][0]["advice"] in shown.text
    assert not shown.tags & {"script", "a", "link"}
    assert len(shown.sources) > 12
    assert all(source.startswith("data:image/png;base64,iVBOR") for source in shown.sources)
    assert (out / "reward.png").read_bytes().startswith(PNG)

    curves, grades = table(out / "curves.csv"), table(out / "grades.csv")
    assert [float(row["reward"]) for row in curves] == [row["reward"] for row in run.metrics]
    assert float(curves[1]["reward_low"]) == run.metrics[1]["reward_interval"][0]
    assert len(grades) == sum(row["n"] for row in run.metrics)
    stored = read_jsonl(run.path / "rollouts/train-000002.jsonl")
    assert [(float(g["reward"]), float(g["advantage"])) for g in grades if g["step"] == "2"] == [
        (trace["reward"], trace["meta"]["advantage"]) for trace in stored
    ]
    assert {g["rewards._minus"] for g in grades} == {"-1.0"}
    assert grades[0]["task_id"] == "'=1+1" and len({g["task_id"] for g in grades}) == len(FORMULAS)
    texts = [g[key] for g in grades for key in ("task_id", "group_id", "reply")]
    assert not any(re.search(r'(^|[;\t\r\n])[\s"]*[=+@-]', text) for text in texts)


def test_a_killed_run_is_shown_for_what_it_is(run, quick):
    shutil.rmtree(run.model)
    for name in ("metrics.jsonl", "rollouts/train-000003.jsonl"):
        (run.path / name).write_bytes((run.path / name).read_bytes()[:-20])
    out = sl.report(run)
    text = Page(out).text
    assert "stopped after step 3" in text and "metrics.jsonl is half written" in text
    assert "train-000003.jsonl, line 12 is half written" in text
    assert len(table(out / "curves.csv")) == 4 and len(table(out / "grades.csv")) == 8 + 35


def test_an_episode_whose_reward_raised_is_shown_as_failed(run, quick):
    rows = read_jsonl(file := run.path / "rollouts/train-000003.jsonl")
    rows[0] |= {"status": "failed", "reward": -9.0, "scores": {}, "meta": {"error": "Oops: <b>"}}
    write_jsonl(file, rows)
    write_jsonl(run.path / "metrics.jsonl", [row | {"failed": 0.25} for row in run.metrics])
    out = sl.report(run)
    html = (out / "index.html").read_text()
    assert html.count('"badge failed">failed<') == 1 and "Oops: <b>" in Page(out).text
    assert [g["error"] for g in table(out / "grades.csv") if g["status"] == "failed"] == [
        "Oops: <b>"
    ]
    assert {row["failed"] for row in table(out / "curves.csv")} == {"0.25"}


def test_a_report_replaces_only_a_report_and_is_as_private_as_the_rollouts(run, quick):
    (out := run.path / "report").mkdir()
    for name in ("index.html", "reward.png", "curves.csv", "grades.csv"):
        (out / name).write_text("mine")
        with pytest.raises(sl.InputError, match=f"{name} is not from an earlier report"):
            sl.report(run)
        assert (out / name).read_text() == "mine"
        (out / name).unlink()
    sl.report(run)
    (run.path / "rollouts/train-000001.jsonl").chmod(0o600)
    assert [file.stat().st_mode & 0o777 for file in sl.report(run).iterdir()] == [0o600] * 4


def test_a_secret_that_only_its_form_gives_away_is_hidden(run, quick):
    rows = read_jsonl(file := run.path / "rollouts/train-000003.jsonl")
    error = {"error": "refused: AccountName=a;AccountKey=Zm9vYmFyMTIzNDU2Nzg5MA==;"}
    write_jsonl(file, [row | {"meta": error} for row in rows])
    out = sl.report(run)
    for name in ("index.html", "grades.csv"):
        assert "refused: " in (text := (out / name).read_text()) and "Zm9vYmFy" not in text


def test_a_run_that_has_just_started(run, quick):
    (run.path / "metrics.jsonl").write_text("")
    (run.path / "report").mkdir()
    (run.path / "report/mine.txt").write_text("kept")
    with locked(run.path):
        out = sl.report(run)
    assert "running" in Page(out).text.split("GRPO of")[0]
    assert "No step has been recorded" in Page(out).text
    assert len(list(out.iterdir())) == 5 and run._repr_png_() is None


def test_rows_without_some_metrics_lack_only_those_curves(run, quick):
    new = {"reward_interval", "reply_tokens", "same_answer", "all_right", "mixed", "all_wrong"}
    now = {panel.title: panel for panel in build_panels(run.metrics)}
    write_jsonl(
        run.path / "metrics.jsonl", [{k: r[k] for k in r.keys() - new} for r in run.metrics]
    )
    old = {panel.title: panel for panel in build_panels(run.metrics)}
    assert now.keys() - old.keys() == {"Groups", "Same answer", "Reply length"}
    assert now["Reward"].curves[0].points[0].low and not old["Reward"].curves[0].points[0].low
    assert "Entropy" in Page(sl.report(run)).text


def test_an_sft_run_shows_its_loss(tiny, tmp_path, quick):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat}])
    run = sl.sft(model=tiny(), data=data, out=tmp_path / "sft", steps=2)
    assert (
        build_panels(run.metrics)[0].title == "Loss" and "Train loss" in Page(sl.report(run)).text
    )
    assert table(run.path / "report/grades.csv") == []


def test_a_run_with_a_teacher_alone_shows_its_kl(job, tiny, quick):
    run = sl.grpo(**job | {"env": None, "teacher": tiny(seed=1)})
    text = Page(sl.report(run)).text
    assert "Held-out KL to the teacher" in text and "Sample conversations" in text
    assert not re.search("Held-out reward|pass rate|reward 0", text)


def test_what_is_not_a_run_is_refused(run, tmp_path):
    (tmp_path / "empty").mkdir()
    causes = {
        "empty": "is empty",
        "gone": "no such",
        "": "folder of runs",
        "run/model": "not a run",
    }
    for name, cause in causes.items():
        with pytest.raises(sl.InputError, match=cause):
            sl.report(tmp_path / name)
    (run.path / "manifest.json").write_text('{"kind": "grpo", "format": 99}')
    with pytest.raises(sl.InputError, match="newer Stemloop"):
        sl.report(run)
    assert not list(tmp_path.rglob("report"))


def test_a_notebook_gets_the_curve_if_there_is_matplotlib(run, monkeypatch):
    assert run._repr_png_().startswith(PNG)
    monkeypatch.delitem(sys.modules, "stemloop.ui.report.charts")
    for name in [name for name in sys.modules if name.startswith("matplotlib")]:
        monkeypatch.setitem(sys.modules, name, None)
    assert run._repr_png_() is None
    with pytest.raises(sl.InputError, match='"dashboard" extra'):
        sl.report(run)


@pytest.mark.slow
def test_the_report_does_without_torch(run):
    code = "import sys, stemloop; stemloop.report(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, run.path], check=True)


@pytest.mark.service
def test_the_page_in_a_browser_asks_for_nothing(run):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        missing("chromium is not installed")
    url, asked = (sl.report(run) / "index.html").as_uri(), []
    with sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        tab = driver.chromium.launch(executable_path=chromium, args=quiet).new_page()
        tab.on("request", lambda request: asked.append(request.url))
        tab.goto(url)
        assert tab.title() == "run: Stemloop report" and MARKUP in tab.inner_text("main")
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert [address for address in asked if not address.startswith("data:")] == [url]


@pytest.mark.slow
def test_the_notebook_runs(tiny, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    for name, value in {"MODEL": tiny(), "STEPS": "2", "TESTS": "6", "GROUP_SIZE": "2"}.items():
        monkeypatch.setenv(f"EXAMPLE_{name}", value)
    notebook = nbformat.read(ROOT / "examples/triage.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pictures = [o.output_type for o in outputs if "image/png" in o.get("data", {})]
    assert pictures == ["execute_result", "display_data"]  # the run itself, and the plot
    assert "after wrong Order 958" in "".join(output.get("text", "") for output in outputs)
