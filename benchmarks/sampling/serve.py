"""`stemloop serve` under 16 clients that share a 700-token system prompt.

`speed` times it beside llama.cpp's server, both in fp32. `promotions` sends 1,000 requests while
the alias is moved back and forth, and counts those that are lost.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx2
import openai
import psutil
from transformers import AutoTokenizer

import stemloop as sl
from stemloop.model.resolve import resolve_model

CLIENTS, SYSTEM_TOKENS = 16, 700
ITEMS = ["lamp", "kettle", "desk", "jacket", "radio", "rug", "clock", "bicycle", "camera", "tent"]


def system_prompt(model: Path) -> str:
    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    rules = " ".join(
        f"A {rng.choice(ITEMS)} may be returned within {rng.randint(5, 90)} days."
        for _ in range(99)
    )
    return tokenizer.decode(tokenizer.encode(f"You work for a shop. {rules}")[:SYSTEM_TOKENS])


@contextmanager
def server(command: list):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with subprocess.Popen(
        [*map(str, command), "--port", str(port)], stdout=quiet, stderr=quiet
    ) as process:
        try:
            while True:
                if process.poll() is not None:
                    sys.exit(f"this ended before it was ready: {command}")
                with suppress(httpx2.TransportError):
                    if httpx2.get(f"{url}/health").is_success:
                        break
                time.sleep(0.2)
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0), process
        finally:
            process.terminate()


def ours(*options) -> list:
    return [sys.executable, "-m", "stemloop", "serve", "--name", "m", *options]


def ask(client: openai.OpenAI, system: str, i: int, new_tokens: int) -> dict:
    rng = random.Random(i)
    item = f"{rng.choice(ITEMS)} that cost ${rng.randint(9, 999)}"
    question = f"{i}: explain at length how to look after a {item}."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    began, first, text = time.perf_counter(), None, ""
    for chunk in client.chat.completions.create(
        model="m",
        messages=messages,
        max_tokens=new_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            first, text = first or time.perf_counter(), text + chunk.choices[0].delta.content
    ended = time.perf_counter()
    times = {"first": (first or ended) - began, "seconds": ended - began}
    return times | {"text": text, "tokens": chunk.usage.completion_tokens, "model": chunk.model}


def load(client: openai.OpenAI, system: str, numbers: range, new_tokens: int) -> tuple[list, float]:
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = list(pool.map(lambda i: ask(client, system, i, new_tokens), numbers))
    return answers, time.perf_counter() - began


def speed(args: argparse.Namespace, model: Path, scratch: Path) -> dict:
    sides = {"stemloop": ours("--model", model)}
    if args.llama:
        from benchmarks.export.to_gguf import convert

        convert(model, scratch / "model.gguf")
        common = f"-np {CLIENTS} -c {CLIENTS * 1024} -t {os.cpu_count()} --host 127.0.0.1 --offline"
        for options in args.llama_options:
            command = [args.llama, "-m", scratch / "model.gguf", *f"{common} {options}".split()]
            sides[f"llama.cpp {options}"] = command
    system, results, texts = system_prompt(model), {}, None
    for name, command in sides.items():
        with server(command) as (client, process):
            _, cold = load(client, system, range(CLIENTS), args.new_tokens)
            answers, seconds = load(
                client, system, range(100, 100 + args.requests), args.new_tokens
            )
            memory = psutil.Process(process.pid).memory_info().rss / 1e9
        texts = texts or [answer["text"] for answer in answers]
        results[name] = {
            "first 16 requests, s": round(cold, 1),
            "tokens/s": round(sum(answer["tokens"] for answer in answers) / seconds, 1),
            "median first token, s": round(median(answer["first"] for answer in answers), 2),
            "median request, s": round(median(answer["seconds"] for answer in answers), 2),
            "GB": round(memory, 2),
            "same text as Stemloop": sum(
                a["text"] == t for a, t in zip(answers, texts, strict=True)
            ),
        }
    return results


def promotions(args: argparse.Namespace, model: Path, scratch: Path) -> dict:
    where = {"name": "shop", "registry": scratch / "registry"}
    with sl.session(model) as session:
        session.forward_backward([sl.Datum([5, 6, 7], [0, 1, 1])])
        session.optim_step(1e-4)
        session.export(scratch / "adapter")
    sl.promote(model=model, force=True, **where)
    system, moves = system_prompt(model), 0
    with (
        server(ours("--model", "shop@prod", "--registry", where["registry"])) as (client, _),
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        sent = [pool.submit(ask, client, system, i, 4) for i in range(args.requests)]
        for moves, due in enumerate(sent[len(sent) // 10 :: len(sent) // 10], 1):
            due.exception()
            if moves % 2:
                sl.promote(model=scratch / "adapter", force=True, **where)
            else:
                sl.rollback(**where)
        served = Counter(each.result()["model"] for each in sent if not each.exception())
    return {"sent": len(sent), "lost": len(sent) - served.total(), "moves": moves, "by": served}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "promotions"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama", help="the path of llama-server; needs `pip install gguf`")
    parser.add_argument("--llama-options", nargs="+", default=["-ctk f32 -ctv f32 -fa off"])
    parser.add_argument("--requests", type=int, help="default: 64, or 1,000 with promotions")
    parser.add_argument("--new-tokens", type=int, default=64)
    args = parser.parse_args()
    args.requests = args.requests or (64 if args.part == "speed" else 1000)
    with tempfile.TemporaryDirectory() as scratch:
        run = speed if args.part == "speed" else promotions
        print(
            json.dumps(
                run(args, resolve_model(args.model).fetch_weights(), Path(scratch)), indent=2
            )
        )


if __name__ == "__main__":
    main()
