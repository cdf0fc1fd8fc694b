"""The generated files are current, and the reference names every field that is really stored."""

import dataclasses
import json
import re

import pytest
from mypy import api as mypy
from support import ROOT, write_jsonl

import stemloop as sl
from scripts import generate_models, generate_options, generate_reference


def undocumented(fields, page):
    text = (ROOT / "docs/reference" / page).read_text("utf-8")
    return set(fields) - set(re.findall(r"`(\w+)`", text))


def test_the_generated_files_are_current():
    files = generate_reference.pages() | {generate_options.TARGET: generate_options.source()}
    files[generate_models.TARGET] = generate_models.page()
    stale = [path.name for path, text in files.items() if path.read_text("utf-8") != text]
    assert not stale, "run make generate"


@pytest.mark.slow
def test_a_type_checker_knows_the_options(tmp_path):
    calls = [
        'sl.grpo(model="m", env=lambda task, trace: 1.0, algo={"preset": "dapo"})',
        'sl.grpo(model="m", group_sise=4)',
        'sl.loop(sft={"epochs": "two"})',
    ]
    (tmp_path / "user.py").write_text("\n".join(["import stemloop as sl", *calls]))
    report = mypy.run([str(tmp_path / "user.py"), "--follow-imports=silent"])[0]
    assert re.findall(r"user.py:(\d): error", report) == ["3", "4"], report


def test_every_metric_is_documented(job, tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}])
    sft = sl.sft(model=job["model"], data=data, out=tmp_path / "sft", steps=1)
    rows = sl.grpo(**job | {"steps": 1}).metrics + sft.metrics
    assert undocumented({field for row in rows for field in row}, "metrics.md") == set()


def test_every_stored_field_is_documented(job, tmp_path):
    options = {key: job[key] for key in ("model", "env", "data", "max_new_tokens")}
    sl.evaluate(**options, out=tmp_path / "eval")
    sl.gate(candidate=tmp_path / "eval", baseline=tmp_path / "eval", env=job["env"])
    sl.tasks(env="triage", count=20, traces=tmp_path / "traces.jsonl")
    sl.curate(tmp_path / "traces.jsonl", out=tmp_path / "data")
    fields = [field.name for field in dataclasses.fields(sl.Trace)]
    for file in ("eval/summary.json", "eval/gate.json", "data/report.json"):
        fields += json.loads((tmp_path / file).read_text())
    assert undocumented(fields, "formats.md") == set()


def test_every_public_name_loads():
    assert all(callable(getattr(sl, name)) for name in sl.__all__)
