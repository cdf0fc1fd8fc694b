import threading

import pytest
from mock_endpoint import GRADER, Handler, Server, asked, reply
from support import write_jsonl

import stemloop as sl
from stemloop.utils import openai_client as judge_client


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It repeats what it is told, which is right on the even ones of 12 tasks."""
    monkeypatch.setattr(judge_client, "BACKOFF", 0.001)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "g.py").write_text(GRADER)
    rows = [
        {"prompt": str(i), "answer": str(i - i % 2), "Difficulty": "ab"[i % 2], "shop": i % 3}
        for i in range(12)
    ]
    with Server(("127.0.0.1", 0), Handler) as mock:
        mock.seen, mock.script, mock.keys, mock.models = [], [], set(), ["m"]
        mock.answer = lambda body: reply(asked(body))
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        job = {"model": mock.url, "env": "g.py:right", "data": write_jsonl("t.jsonl", rows)}
        mock.line = ["eval", *(f"--{key}={value}" for key, value in job.items()), "--out=e"]
        mock.evaluate = lambda **options: sl.evaluate(**job | {"out": "e"} | options)
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()
