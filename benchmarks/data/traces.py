"""Seconds and peak memory of `ingest` and `curate` on generated support traces.

python -m benchmarks.data.traces --counts 10000 100000 1000000 --format otlp

A trace is a row (chat), a span for each call (otlp), or a conversation of several questions, logged
request by request with its feedback in another file (requests). Memory is that of all processes.
"""

import argparse
import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson
import psutil

SYSTEM = " ".join(
    f"Rule {n}: before you {act} an order, look it up, confirm who is asking, and say what you did."
    for n, act in enumerate(["refund", "cancel", "replace", "track", "change", "split"] * 2, 1)
)
ORDER = {"order_id": {"type": "string", "description": "The order, such as ORD-10432."}}
PARAMETERS = {
    "get_order": ORDER,
    "refund": ORDER | {"amount": {"type": "number", "minimum": 0}},
    "cancel": ORDER,
    "replace": ORDER,
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Use {name} on one order of the customer.",
            "parameters": {"type": "object", "properties": fields, "required": list(fields)},
        },
    }
    for name, fields in PARAMETERS.items()
]
REQUESTS = {
    "refund": ["I want my money back for the {} in {}.", "Please refund the {} from order {}."],
    "cancel": ["Stop the {} in order {} before it ships.", "I no longer want the {} ({})."],
    "replace": ["The {} from {} came broken, send another.", "Can you swap my {}? It is {}."],
}
ITEMS = ["lamp", "kettle", "jacket", "keyboard", "blanket", "router", "camera", "tent", "helmet"]
SYLLABLES = [a + b for a in "bdfgklmnprstv" for b in "aeiou"]
VOCABULARY = [a + b + c for a in SYLLABLES[::3] for b in SYLLABLES[::2] for c in ("", "n", "la")]
FAULTS = ("cut", "empty", "refusal", "bad_call", "dangling")


def prose(rng: random.Random, low: int, high: int) -> str:
    """Made-up words, of which a few are common and most are rare."""
    count = rng.randint(low, high)
    return " ".join(VOCABULARY[int(len(VOCABULARY) ** rng.random()) - 1] for _ in range(count))


def exchange(n: int, name: str, arguments: dict, result: dict) -> list[dict]:
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{n}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)},
    ]


def conversation(rng: random.Random) -> dict:
    action, item = rng.choice(list(REQUESTS)), rng.choice(ITEMS)
    order, amount = f"ORD-{rng.randrange(10**6)}", rng.randrange(500, 40000) / 100
    email, phone = f"{prose(rng, 1, 1)}{rng.randrange(99)}@mail.test", rng.randrange(1000, 9999)
    private = [f"Write to {email}.", f"Call me on (415) 555-{phone}.", "Card 4111 1111 1111 1111."]
    aside = rng.choice(private) if rng.random() < 0.3 else ""
    request = f"{rng.choice(REQUESTS[action]).format(item, order)} {prose(rng, 0, 40)} {aside}"
    found = {"order_id": order, "email": email, "date": "2026-05-29", "note": prose(rng, 10, 30)}
    found["items"] = [{"name": item, "price": amount, "status": "delivered"}]
    arguments = {"order_id": order} | ({"amount": amount} if action == "refund" else {})
    fault = rng.choice(FAULTS) if rng.random() < 0.08 else None
    reply = f"Done: {action} for the {item} in {order}, ${amount}. {prose(rng, 20, 80)}."
    reply = {"empty": "", "refusal": "I'm sorry, but I can't help with that."}.get(fault, reply)
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": request.strip()},
        *exchange(0, "get_order", {"order_id": order}, found),
        *exchange(1, action, {"order": 7} if fault == "bad_call" else arguments, {"ok": True}),
        {"role": "assistant", "content": reply},
    ]
    if fault == "dangling":
        del messages[3]
    row = {"messages": messages, "tools": TOOLS}
    row["finish_reason"] = "length" if fault == "cut" else "stop"
    return row | ({"scores": {"feedback": float(rng.random() < 0.8)}} if rng.random() < 0.3 else {})


def conversations(count: int, seed: int = 0) -> Iterator[dict]:
    """One in ten repeats a recent one, half of those with a word added."""
    rng, recent = random.Random(seed), {}
    for n in range(count):
        if recent and rng.random() < 0.1:
            row = orjson.loads(orjson.dumps(recent[rng.randrange(len(recent))]))
            row["messages"][1]["content"] += rng.choice(["", " Thanks!"])
        else:
            row = recent[min(len(recent), rng.randrange(1000))] = conversation(rng)
        yield row | {"id": f"{n + 1:032x}"}


def parts(message: dict) -> dict:
    if message["role"] == "tool":
        own = {"id": message["tool_call_id"], "response": message["content"]}
        return {"role": "tool", "parts": [{"type": "tool_call_response"} | own]}
    calls = [
        {"type": "tool_call", "id": c["id"], **c["function"]} for c in message.get("tool_calls", [])
    ]
    text = [] if calls else [{"type": "text", "content": message["content"]}]
    return {"role": message["role"], "parts": text + calls}


def otlp(row: dict) -> dict:
    """A span for each call of the model, which repeats the conversation so far."""
    messages, spans = [parts(message) for message in row["messages"]], []
    for i, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        last = i == len(messages) - 1
        ending = {"finish_reason": row["finish_reason"] if last else "tool_call"}
        values = {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": orjson.dumps(messages[:i]).decode(),
            "gen_ai.output.messages": orjson.dumps([message | ending]).decode(),
            "gen_ai.tool.definitions": orjson.dumps(TOOLS).decode(),
        }
        attributes = [{"key": k, "value": {"stringValue": v}} for k, v in values.items()]
        if last and "scores" in row:
            attributes += [
                {"key": "gen_ai.evaluation.name", "value": {"stringValue": "feedback"}},
                {
                    "key": "gen_ai.evaluation.score.value",
                    "value": {"doubleValue": row["scores"]["feedback"]},
                },
            ]
        span = {"traceId": row["id"], "spanId": f"{row['id'][-14:]}{i:02x}", "name": "chat"}
        spans.append(span | {"startTimeUnixNano": str(10**18 + i), "attributes": attributes})
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def requests(count: int, seed: int = 0) -> Iterator[tuple[dict, dict | None]]:
    """Each logged call, and any feedback on it. One reply in five is rated, and some corrected."""
    rng = random.Random(seed)
    for n in range(count):
        order = f"ORD-{rng.randrange(10**6)}"
        messages = [{"role": "system", "content": SYSTEM}]
        for turn in range(rng.randint(1, 5)):
            aside = f" Write to {prose(rng, 1, 1)}{n % 99}@mail.test." * (rng.random() < 0.1)
            asked = f"About the {rng.choice(ITEMS)} in {order}: {prose(rng, 4, 30)}?{aside}"
            messages.append({"role": "user", "content": asked})
            reply = {"role": "assistant", "content": f"{prose(rng, 10, 60)}."}
            choice = {"index": 0, "message": reply, "finish_reason": "stop"}
            response = {"id": f"chatcmpl-{n}-{turn}", "object": "chat.completion"}
            response["choices"] = [choice]
            response["usage"] = {"prompt_tokens": 250 + 80 * turn, "completion_tokens": 50}
            call = {"request": {"model": "support", "messages": messages}, "response": response}
            chance, feedback = rng.random(), {"id": response["id"], "score": 1}
            if chance < 0.06:
                feedback["score"] = 0
            if chance < 0.03:
                feedback["correction"] = f"{prose(rng, 10, 60)}."
            yield (
                call | {"latency_ms": rng.randrange(200, 3000)},
                feedback if chance < 0.2 else None,
            )
            messages = [*messages, reply]


def write_logs(count: int, form: str, folder: Path) -> list[Path]:
    log, ratings = folder / "log.jsonl", folder / "feedback.jsonl"
    if form != "requests":
        with log.open("wb") as file:
            for row in conversations(count):
                file.write(orjson.dumps(otlp(row) if form == "otlp" else row) + b"\n")
        return [log]
    with log.open("wb") as file, ratings.open("wb") as other:
        for call, feedback in requests(count):
            file.write(orjson.dumps(call) + b"\n")
            if feedback:
                other.write(orjson.dumps(feedback) + b"\n")
    return [log, ratings]


def memory(root: psutil.Process) -> int:
    """The resident bytes of a process and all its descendants. Shared pages count for each."""
    total = 0
    with suppress(psutil.Error):  # one has just ended
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measured(*arguments: object) -> dict:
    command = [sys.executable, "-m", "stemloop", *map(str, arguments), "--json"]
    began, used, peak = time.perf_counter(), cpu_seconds(), 0
    with tempfile.TemporaryFile() as result, psutil.Popen(command, stdout=result) as process:
        while process.poll() is None:
            peak = max(peak, memory(process))
            time.sleep(0.1)
        if process.returncode:
            sys.exit(f"{arguments[0]} failed")
        result.seek(0)
        return {
            "seconds": time.perf_counter() - began,
            "cpu_seconds": cpu_seconds() - used,
            "peak_gb": peak / 1e9,
            "result": json.load(result),
        }


def run(count: int, form: str, folder: Path) -> dict:
    logs, traces = write_logs(count, form, folder), folder / "traces.jsonl"
    size = sum(log.stat().st_size for log in logs) / 1e9
    ingest = measured("ingest", *logs, "--out", traces)
    for log in logs:
        log.unlink()
    curate = measured("curate", traces, "--out", folder / "curated")
    return {"count": count, "format": form, "input_gb": size, "ingest": ingest, "curate": curate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--format", choices=["chat", "otlp", "requests"], default="chat")
    parser.add_argument("--scratch", help="a folder with 30 KB of room for each trace")
    parser.add_argument("--json", type=Path, help="a file for the results")
    options, results = parser.parse_args(), []
    columns = (f"{stage} {unit}" for stage in ("ingest", "curate") for unit in ("s", "CPU s", "GB"))
    print(f"| traces | input GB | {' | '.join(columns)} | total s | kept |")
    print("|---" * 10 + "|")
    for count in options.counts:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            results.append(result := run(count, options.format, Path(folder)))
        stages = result["ingest"], result["curate"]
        cells = " | ".join(
            "{seconds:.1f} | {cpu_seconds:.1f} | {peak_gb:.2f}".format(**s) for s in stages
        )
        total, kept = sum(stage["seconds"] for stage in stages), stages[1]["result"]["kept"]
        print(f"| {count:,} | {result['input_gb']:.2f} | {cells} | {total:.1f} | {kept:,} |")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
