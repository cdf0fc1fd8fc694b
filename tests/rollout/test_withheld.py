import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from support import read_jsonl, write_jsonl

import stemloop as sl


class Handler(BaseHTTPRequestHandler):
    """Says "yes", and ends for the reason that the prompt names."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {"message": {"content": "yes"}, "finish_reason": body["messages"][0]["content"]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


def test_a_reply_that_the_provider_withheld_is_masked(tmp_path):
    reasons = ["stop", "content_filter", "refusal", "SAFETY", "guardrail_intervened", "error"]
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        summary = sl.evaluate(
            model=f"http://127.0.0.1:{server.server_port}/v1",
            model_name="m",
            env=lambda task, trace: trace.reply == "yes",
            data=write_jsonl(tmp_path / "q.jsonl", [{"prompt": reason} for reason in reasons]),
            out=tmp_path / "e",
            concurrency=1,
        )
        server.shutdown()
    assert (summary["reward"], summary["errors"], summary["failed"]) == (1, 5 / 6, 0)
    for reason, row in zip(reasons[1:], read_jsonl(tmp_path / "e/traces.jsonl")[1:], strict=True):
        assert (row["reward"], row["meta"]["stopped"]) == (None, "error")
        assert reason in row["meta"]["error"]
