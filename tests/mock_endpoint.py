"""A hosted model's chat endpoint, whose answers a test scripts."""

import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GRADER = """
FULL = {"marks": 1.0}

def worth():
    return FULL["marks"]

def right(task, trace):
    return worth() * (trace.reply == task.info["answer"])
"""


def reply(content=None, finish="stop", model="m-1", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish}
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    return 200, {}, json.dumps({"model": model, "choices": [choice], "usage": usage})


def call(name, arguments):
    return {"id": "x", "type": "function", "function": {"name": name, "arguments": arguments}}


def asked(body):
    return body["messages"][-1]["content"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {}, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append(body)
        server.keys.add(self.headers["Authorization"])
        answer = server.script.pop(0) if server.script else server.answer
        self.answer(*(answer(body) if callable(answer) else answer))

    def answer(self, status, headers, text):
        with suppress(OSError):  # the client has left
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64
