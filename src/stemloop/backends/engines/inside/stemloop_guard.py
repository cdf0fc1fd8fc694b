"""Runs inside a vLLM server, whose API key does not protect the routes for weights and sleep.

This folder goes on that server's PYTHONPATH, so it holds nothing else and imports nothing of ours.
"""

import hmac
import os
from typing import Any


class Guard:
    """ASGI middleware that requires the key for every route but /health."""

    def __init__(self, app: Any) -> None:
        self.app, self.expected = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        public = scope["type"] == "lifespan" or scope["path"] == "/health"
        if public or hmac.compare_digest(given, self.expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
