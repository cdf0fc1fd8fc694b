"""Servers as processes of ours."""

import json
import subprocess
import sys
from contextlib import closing, suppress

import httpx2
import psutil
import pytest

from stemloop.backends.engines.process import ServerProcess
from stemloop.errors import InputError, StemloopError
from stemloop.model.config import BackendConfig


@pytest.fixture
def report(tmp_path, monkeypatch):
    """How the stand-in was last started."""
    monkeypatch.setenv("STANDIN_REPORT", str(file := tmp_path / "report.json"))
    return lambda: json.loads(file.read_text())


def ended(pids):
    """Waits for it. A zombie has ended, though a container may never collect it."""
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            for _ in range(600):
                if process.status() == psutil.STATUS_ZOMBIE:
                    break
                with suppress(psutil.TimeoutExpired):
                    process.wait(0.05)
            else:
                return False
    return True


def test_a_server_is_guarded_quiet_and_leaves_nothing_behind(
    engine, engine_python, report, tmp_path, monkeypatch
):
    for name, value in {"CUDA_VISIBLE_DEVICES": "4,5,GPU-a", "RANK": "0", "RAY_X": "1"}.items():
        monkeypatch.setenv(name, value)
    config = BackendConfig(engine=engine, engine_python=engine_python, colocate=True)
    log = tmp_path / "logs" / "server.log"
    with closing(ServerProcess(config, "a model; $HOME", 12, gpus=[0, 2], log=log)) as server:
        url = httpx2.URL(server.start())
        started = report()
        route = "/resume" if engine == "vllm" else "/continue_generation"
        address = f"http://{url.host}:{url.port}{route}"
        assert url.host == "127.0.0.1" and httpx2.post(address, trust_env=False).status_code == 401
        key = {"Authorization": f"Bearer {url.password}"}
        assert httpx2.post(address, headers=key, trust_env=False).is_success
    variables = started["variables"]
    assert variables["CUDA_VISIBLE_DEVICES"] == "4,GPU-a" and variables["DO_NOT_TRACK"] == "1"
    assert not {"RANK", "RAY_X"} & variables.keys() and "a model; $HOME" in started["argv"]
    assert "sleeps=True" in log.read_text() and url.password not in log.read_text()
    assert ended(started["pids"])


def test_starting_again_ends_what_a_killed_server_left(engine_python, report):
    config = BackendConfig(engine="vllm", engine_python=engine_python)
    with closing(ServerProcess(config, "model", None)) as server:
        server.start()
        first = report()["pids"]
        psutil.Process(first[0]).kill()
        assert httpx2.get(server.start() + "/health", trust_env=False).is_success
        assert ended(first)


def test_a_server_dies_with_the_process_that_started_it(engine_python, report):
    script = (
        "import os, sys; "
        "from stemloop.backends.engines.process import BackendConfig, ServerProcess; "
        "config = BackendConfig(engine='sglang', engine_python=sys.argv[1]); "
        "server = ServerProcess(config, 'model', 0); "
        "server.start(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, engine_python]).returncode == -9
    assert ended(report()["pids"])


def test_a_failed_start_shows_the_end_of_the_log(engine_python, tmp_path):
    config = BackendConfig(engine="vllm", engine_python=engine_python, engine_args=["--wrong", 1])
    with pytest.raises(StemloopError, match=r"(?s)ended with code 2.*arguments: --wrong 1"):
        ServerProcess(config, "model", 8).start()
    (slow := tmp_path / "slow").write_text("#!/bin/sh\nexec sleep 600\n")
    slow.chmod(0o755)
    with pytest.raises(StemloopError, match=r"not ready within backend\.timeout"):
        ServerProcess(
            BackendConfig(engine="vllm", engine_python=slow, timeout=0.1), "model", 8
        ).start()


@pytest.mark.parametrize(
    ("python", "rank", "gpus", "fix"),
    [
        (None, 8, None, "needs backend.engine_python"),
        ("/no/such/python", 8, None, "is not a program"),
        (sys.executable, 1024, None, "lower lora.rank"),
        (sys.executable, 8, [2], "needs GPU 2"),
    ],
)
def test_what_cannot_start_is_refused_at_once(python, rank, gpus, fix, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(InputError, match=fix):
        ServerProcess(BackendConfig(engine="vllm", engine_python=python), "model", rank, gpus)
