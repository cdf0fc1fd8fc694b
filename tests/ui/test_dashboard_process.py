"""The dashboard's process: where it listens, and when it ends."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import pytest
import rich.console
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import stemloop as sl
from stemloop.ui.dashboard import dashboard as viewing
from stemloop.ui.dashboard.server import require_token


@pytest.fixture
def busy():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_bad_input(tmp_path, busy):
    for folder, port, why in (("no", 0, "no such folder"), ("", -1, "65535"), ("", busy, "in use")):
        with pytest.raises(sl.InputError, match=why):
            sl.dashboard(tmp_path / folder, port)


def dashboard_process(folder):
    # An earlier test may have left a zombie, which has no command line.
    alive = (p for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE)
    (child,) = (p for p in alive if str(folder) in p.cmdline())
    return child


def test_beside_takes_another_port_and_ends_with_the_block(tmp_path, busy, monkeypatch, caplog):
    monkeypatch.setattr(viewing, "PORT", busy)
    with caplog.at_level("INFO", "stemloop"), viewing.background_dashboard(tmp_path) as url:
        child = dashboard_process(tmp_path)
        ((host, port),) = (c.laddr for c in child.net_connections() if c.status == "LISTEN")
    assert url.startswith(f"http://{host}:{port}/") and host == "127.0.0.1" and port != busy
    assert not child.is_running()


def test_every_route_needs_the_token_and_no_log_holds_it(tmp_path, caplog, capfd):
    with caplog.at_level("INFO", "stemloop"), viewing.background_dashboard(tmp_path) as url:
        origin, _, token = url.rpartition("/")
        with httpx2.Client(trust_env=False, timeout=120) as client:
            assert client.get(f"{url}/_stcore/health").status_code == 200
            routes = ("", "rollouts", "favicon.png", "media/a.png", "_stcore/health")
            for start in ("", f"{token[:-1]}/", f"{token}0/", "é/"):
                for route in (*routes, "_stcore/agent/interact"):
                    for method in ("GET", "POST"):
                        answer = client.request(method, f"{origin}/{start}{route}")
                        assert answer.status_code == 403 and token not in answer.text
            assert token not in str(client.cookies)
        connect(f"ws{url[4:]}/_stcore/stream", proxy=None).__enter__().close()
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws{origin[4:]}/_stcore/stream", proxy=None).__enter__()
        child = dashboard_process(tmp_path)
        assert len(token) >= 32 and token not in f"{child.cmdline()} {child.environ()}"
        file = Path(re.search(r"URL is in (\S+),", caplog.text)[1])
        assert file.read_text() == f"{url}\n" and file.stat().st_mode & 0o777 == 0o600
    assert token not in caplog.text + "".join(capfd.readouterr())
    assert not file.exists() and not list(tmp_path.iterdir())


def test_a_terminal_and_a_notebook_are_shown_the_url(tmp_path, monkeypatch, caplog, capsys):
    reader, writer = os.openpty()
    with open(reader) as screen, open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with caplog.at_level("INFO", "stemloop"), viewing.background_dashboard(tmp_path) as first:
            assert first in screen.readline()
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    with caplog.at_level("INFO", "stemloop"), viewing.background_dashboard(tmp_path) as second:
        assert second in capsys.readouterr().err
    assert first.split("/")[-1] != second.split("/")[-1] and not caplog.text


def test_without_the_extra_training_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "streamlit", None)
    with pytest.raises(sl.InputError, match='"dashboard" extra'):
        viewing.check_dashboard()
    with viewing.background_dashboard(tmp_path) as url:
        assert url is None and "going on without" in caplog.text


def test_it_ends_when_its_parent_is_killed(tmp_path):
    script = "from stemloop.ui.dashboard.dashboard import *\n"
    script += "with background_dashboard('.') as url: input(url + '\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as parent:
        assert parent.stdout.readline().startswith(b"http://127.0.0.1:")
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
        assert parent.stdout.read() == b""
    alive = psutil.wait_procs([child], timeout=15)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize("kind", ["http", "websocket"])
@pytest.mark.parametrize(
    ("host", "origin", "allowed"),
    [
        ("127.0.0.1:8501", None, True),
        ("localhost:9000", "http://localhost:9000", True),
        ("localhost:8501", "http://localhost:3000", False),
        ("localhost:8501", "https://other.test", False),
        ("other.test:8501", "http://other.test:8501", False),
    ],
)
def test_only_our_own_page_reaches_streamlit(kind, host, origin, allowed):
    reached, sent = [], []

    async def app(scope, receive, send):
        reached.append(scope)

    async def send(message):
        sent.append(message)

    headers = [(k, v.encode()) for k, v in ((b"host", host), (b"origin", origin)) if v]
    asyncio.run(
        require_token(app, "t")({"type": kind, "path": "/t/", "headers": headers}, None, send)
    )
    assert (bool(reached), bool(sent)) == (allowed, not allowed)
