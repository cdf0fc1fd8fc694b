"""One server that stands in for a hosted model, a judge and Ray's Jobs API."""

import errno
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# Stored hashes cover the URL, so the port is fixed. Test processes take turns to hold it.
PORT = 21420
URL = f"http://127.0.0.1:{PORT}"


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", PORT), Handler)
        self.asked = []  # the prompt of each request to the model
        self.judged = 0  # requests to the judge
        self.failing = None  # a prompt that gets HTTP 500
        self.package = self.job = None  # what was submitted to Ray

    def chat(self, request):
        messages = request["messages"]
        if request["model"] == "judge":
            self.judged += 1
            codes = re.findall(r"VERDICT (\w+):", messages[0]["content"])
            score = 8 * messages[1]["content"].count("z")
            return 200, completion(request, "\n".join(f"VERDICT {c}: {score}" for c in codes))
        prompt = next(m["content"] for m in messages if m["role"] == "user")
        self.asked.append(prompt)
        if prompt == self.failing:
            return 500, {"error": {"message": "overloaded"}}
        if messages[-1]["role"] == "tool":
            return 200, completion(request, messages[-1]["content"])
        if request.get("tools"):
            function = {"name": "stock", "arguments": json.dumps({"item": prompt.split()[0]})}
            call = {"id": "call_0", "type": "function", "function": function}
            return 200, completion(request, None, tool_calls=[call])
        if "<answer>" in json.dumps(messages):
            return 200, completion(request, "<think>Surely.</think><answer>B</answer>")
        return 200, completion(request, "ok" if sum(prompt.encode()) % 4 else "zx")

    def answer(self, method, path, body):
        job = {"type": "SUBMISSION", "status": "RUNNING", "entrypoint": "", "submission_id": "job"}
        match method, path.strip("/").split("/"):
            case "POST", ["v1", "chat", "completions"]:
                return self.chat(json.loads(body))
            case "GET", ["api", "version"]:
                return 200, {"ray_version": "2.60.0"}
            case "PUT", ["api", "packages", *_]:
                self.package = body
                return 200, {}
            case "GET", ["api", "jobs"]:
                return 200, []
            case "POST", ["api", "jobs"]:
                self.job = json.loads(body)
                return 200, dict.fromkeys(("job_id", "submission_id"), self.job["submission_id"])
            case "GET", ["api", "jobs", "remote"]:
                return 200, job
            case "GET", ["api", "jobs", "remote", "logs"]:
                return 200, {"logs": Path("cluster/log.txt").read_text("utf-8")}
        return 404, {}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.command, self.path, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


def completion(request, content, **fields):
    message = {"role": "assistant", "content": content, **fields}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if fields else "stop"}
    usage = {"prompt_tokens": 9, "completion_tokens": 3}
    return {"model": request["model"], "choices": [choice], "usage": usage}


@contextmanager
def running():
    with _bound() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _bound():
    deadline = time.monotonic() + 300
    while True:
        try:
            return MockServer()
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.05)
