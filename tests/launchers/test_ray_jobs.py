"""Jobs on a real Ray head, which listens on loopback and can reach nothing else."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import ROOT, free_port, running, untimed

import stemloop as sl
from stemloop.backends.ray.cluster import telemetry_off_env
from stemloop.launchers import transfer

pytestmark = pytest.mark.service

HELD = """\
import itertools, os, time
from reward import noise

calls = itertools.count()

def reward(task, trace):
    if next(calls) == 8 and os.environ.get("HOLD"):
        print("holding", os.environ["HOLD"], os.environ["JUDGE"], flush=True)
        time.sleep(600)
    return noise(task, trace)
"""


@pytest.fixture(scope="module")
def token():
    """Ray reads these once for a process, and other tests have their own."""
    from ray._private.authentication_test_utils import reset_auth_token_state

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", value := secrets.token_hex(32))
        reset_auth_token_state()
        yield value
    reset_auth_token_state()


@pytest.fixture(scope="module")
def head(token):
    """Its address and its home. A socket's path is limited, so the folder is a short one."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        dead, port = f"http://127.0.0.1:{free_port()}", free_port()
        proxies = {"http_proxy": dead, "https_proxy": dead, "no_proxy": "127.0.0.1,localhost"}
        variables = os.environ | proxies | {name.upper(): v for name, v in proxies.items()}
        variables |= telemetry_off_env(Path(home)) | {"ON_THE_NODE": "known-to-the-node"}
        ports = ["port", "dashboard-agent-listen-port", "ray-client-server-port"]
        options = [f"--{name}={free_port()}" for name in ports]
        options += ["--min-worker-port=0", "--max-worker-port=0", f"--temp-dir={home}"]
        options += ["--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1"]
        options += [f"--dashboard-port={port}", "--num-cpus=2", "--num-gpus=0"]
        options += ["--object-store-memory=100000000", "--disable-usage-stats"]
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", *options]
        address = f"http://127.0.0.1:{port}"
        with running(command, f"{address}/api/gcs_healthz", env=variables) as process:
            try:
                yield address, Path(home)
            finally:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()


@pytest.fixture
def cluster(head, laptop, monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", head[0])
    return head[1]


def test_a_job_is_stopped_resumed_and_fetched(cluster, tiny, monkeypatch):
    Path("held.py").write_text(HELD)
    options = {"config": "job.yaml", "model": tiny(), "env": "held.py:reward", "lr": 1e-2}
    options |= {"save_every": 0, "reward_timeout": 900}
    hold = {"variables": {"HOLD": "${{ it's }}"}, "secrets": {"JUDGE": "ON_THE_NODE"}}
    job = sl.launch("ray", **options, job=hold)
    held = next(line for line in job.logs(follow=True) if line.startswith("holding"))
    assert held == "holding ${{ it's }} (hidden)" and job.status().state == "running"
    with pytest.raises(sl.InputError, match="still running"):
        sl.launch("ray", **options)
    job.stop()
    assert job.status().state == "stopped"
    assert os.listdir(cluster / "stemloop/runs/first-try/checkpoints") == ["step-000001"]

    sl.launch("ray", **options)
    monkeypatch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{free_port()}")  # the job knows its own
    job = sl.job("first-try")
    assert job.follow().state == "succeeded", "\n".join(job.logs())
    assert [line.split()[1] for line in job.logs() if line.startswith("train ")] == ["2/2"]
    mirrored, run = sl.Run(job.out).metrics, job.fetch()
    assert run.metrics == mirrored
    assert untimed(run.metrics) == untimed(sl.grpo(**options, out="here").metrics)
    tasks = {"env": "reward.py:noise", "data": "train.jsonl", "max_new_tokens": 2}
    assert sl.evaluate(model=run.path, out="eval", **tasks)["n"] == 8
    (log,) = cluster.glob("session_latest/logs/job-driver-fetch-*.log")
    assert transfer.DATA not in log.read_text()


def test_what_cannot_run_says_why(cluster):
    command = [sys.executable, "-m", "stemloop", "launch", "ray", "--config", "job.yaml"]
    wrong = subprocess.run(command, env=os.environ | {"RAY_AUTH_TOKEN": "0"}, capture_output=True)
    assert wrong.returncode == 2 and b"wants its token" in wrong.stderr
    with pytest.raises(sl.InputError, match="needs 2 GPUs on one node, and the cluster has 0"):
        sl.launch("ray", config="job.yaml", gpus=2)
    with pytest.raises(sl.InputError, match="no Ray Jobs API answers"):
        sl.launch("ray", config="job.yaml", job={"ray_address": f"http://127.0.0.1:{free_port()}"})
    assert os.listdir(os.environ["STEMLOOP_JOBS"]) == []
    Path("needy.py").write_text("from only_on_the_laptop import reward")
    status = sl.launch("ray", config="job.yaml", env="needy.py:reward", name="needy").follow()
    assert status.state == "failed" and "exit code 2, error: needy.py, line 1" in status.detail


def test_the_notebook_runs(cluster, laptop, tiny, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    for name, value in {"MODEL": tiny(), "STEPS": "1", "TESTS": "2", "GROUP_SIZE": "2"}.items():
        monkeypatch.setenv(f"EXAMPLE_{name}", value)
    notebook = nbformat.read(ROOT / "examples/launch.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, resources={"metadata": {"path": laptop}}).execute()
    run = sl.Run("runs/triage-on-ray")
    assert [row["phase"] for row in run.metrics] == ["eval", "train", "eval"]
    assert (run.model / "adapter_model.safetensors").exists()
