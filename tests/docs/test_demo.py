"""The demo learns as much as the README says, with a real model."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT

import stemloop as sl
from stemloop.recipes.demo import SETTINGS
from stemloop.runs.health import check_health


@pytest.mark.slow
@pytest.mark.learns
def test_the_demo_learns_from_a_wheel_outside_the_checkout(smol, tmp_path):
    def call(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, text=True, **options)

    call(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    call(sys.executable, "-m", "venv", "env")
    call("env/bin/pip", "install", "--no-deps", *tmp_path.glob("dist/*.whl"))
    # The dependencies come from this environment; its link to the checkout is not followed.
    variables = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    options = {"env": variables, "stdout": subprocess.PIPE}
    where = call("env/bin/python", "-c", "import stemloop; print(stemloop.__file__)", **options)
    assert where.stdout.startswith(str(tmp_path))
    shown = call("env/bin/stemloop", "demo", **options).stdout
    assert all(text in shown for text in ("best constant answer", "right: ", "What to try next"))
    result = json.loads(call("env/bin/stemloop", "demo", "--json", **options).stdout)
    assert result["after"]["pass_rate"] >= result["before"]["pass_rate"] + 0.25
    run = sl.Run(tmp_path / result["out"])
    assert check_health(run.metrics, run.config) == []
    call("env/bin/stemloop", "report", result["out"], **options)  # its template is in the wheel


@pytest.mark.slow
@pytest.mark.learns
def test_the_demo_task_learns_at_staleness_2(smol, tmp_path):
    rows = sl.grpo(**SETTINGS, max_staleness=2, out=tmp_path).metrics
    assert max(row.get("staleness", 0) for row in rows) == 2
    assert rows[-1]["pass_rate"] >= rows[0]["pass_rate"] + 0.15
