"""Starting an OpenAI-compatible server, and what its clients ask."""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import openai
from transformers import AutoTokenizer

ITEMS = ["lamp", "kettle", "desk", "jacket", "radio", "rug", "clock", "bicycle", "camera", "tent"]


class Prompts:
    def __init__(self, model: Path) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)

    def system(self, shop: int, tokens: int) -> str:
        """Those of two shops differ from their first words on."""
        rng = random.Random(shop)
        rules = " ".join(
            f"A {rng.choice(ITEMS)} may be returned within {rng.randint(5, 90)} days."
            for _ in range(tokens // 8)
        )
        ids = self.tokenizer.encode(f"Shop {shop} employs you. {rules}", verbose=False)
        return self.tokenizer.decode(ids[:tokens])


def stemloop(*options) -> list:
    return [sys.executable, "-m", "stemloop", "serve", "--name", "m", *options]


@contextmanager
def server(command: list, source: Path | None = None):
    """A client and the server's process. `source` is the folder to import Stemloop from."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*map(str, command), "--port", str(port)]
    variables = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=variables) as process,
    ):
        try:
            while True:
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()[-2000:]}\nthis ended before it was ready: {command}")
                with suppress(httpx2.TransportError):
                    if httpx2.get(f"{url}/health").is_success:
                        break
                time.sleep(0.2)
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0), process
        finally:
            process.terminate()


def ask(client: openai.OpenAI, system: str, i: int, new_tokens: int, **options) -> dict:
    rng = random.Random(i)
    item = f"{rng.choice(ITEMS)} that cost ${rng.randint(9, 999)}"
    question = f"{i}: explain at length how to look after a {item}."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    began, first, text = time.perf_counter(), None, ""
    for chunk in client.chat.completions.create(
        model="m",
        messages=messages,
        max_tokens=new_tokens,
        stream=True,
        stream_options={"include_usage": True},
        **{"temperature": 0} | options,
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            first, text = first or time.perf_counter(), text + chunk.choices[0].delta.content
    ended = time.perf_counter()
    times = {"first": (first or ended) - began, "seconds": ended - began}
    return times | {"text": text, "tokens": chunk.usage.completion_tokens, "model": chunk.model}
