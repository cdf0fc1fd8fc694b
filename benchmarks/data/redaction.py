"""Whether a model that is trained on redacted traces works as well on real addresses.

python -m benchmarks.data.redaction --seeds 3

The model learns to extract a record from a customer's message. It is then tested twice on the same
messages: as curate redacted them, and with the addresses that they had.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import mean

import stemloop as sl

SYSTEM = "Extract the customer's e-mail address and order as JSON."
# Unlike the stand-ins on purpose: other names, nicknames, underscores and other domains.
FIRST = ["aiko", "ben", "chidi", "dave", "emma", "farah", "hamza", "kate", "mei", "oleg", "tom"]
LAST = ["adeyemi", "berg", "chowdhury", "dvorak", "fujita", "haddad", "nguyen", "price", "walsh"]
NICKNAMES = ["bluefox", "catlover", "dragonfly", "gamer", "moonlight", "pixel", "runner", "sunny"]
DOMAINS = ["gmail.com", "outlook.com", "yahoo.co.uk", "northwind.io", "uni-graz.at", "shop24.de"]
MESSAGES = [
    "My {item} from order {order} came broken. Write to {email} please.",
    "This is {email}. Where is the {item}? The order is {order}.",
    "Order {order}: I want to return the {item}. My address is {email}",
    "Please send the invoice for {order} to {email}, thanks.",
    "I used {email} to buy a {item} (order {order}) and got no receipt.",
    "Don't write to {other} any more, use {email}. It is about order {order}.",
]
ITEMS = ["lamp", "kettle", "jacket", "keyboard", "blanket", "router", "camera", "tent"]


def address(rng: random.Random) -> str:
    first, last, number = rng.choice(FIRST), rng.choice(LAST), rng.randrange(100)
    mailboxes = [f"{first}.{last}", f"{first[0]}{last}", f"{first}_{last}{number}", first + last]
    mailbox = rng.choice([*mailboxes, f"{rng.choice(NICKNAMES)}{number}"])
    return f"{mailbox}@{rng.choice(DOMAINS)}"


def trace(rng: random.Random) -> dict:
    record = {"email": address(rng), "order": f"A{rng.randrange(1000, 10000)}"}
    text = rng.choice(MESSAGES).format(item=rng.choice(ITEMS), other=address(rng), **record)
    turns = {"system": SYSTEM, "user": text, "assistant": json.dumps(record)}
    return {"messages": [{"role": r, "content": c} for r, c in turns.items()], "record": record}


def extracted(task: sl.Task, trace: sl.Trace) -> float:
    try:
        return float(json.loads(trace.reply) == task.info["record"])
    except ValueError:
        return 0.0


def curated(rows: list[dict], out: Path, redact: bool = True) -> Path:
    log = out.with_suffix(".jsonl")
    log.write_text("".join(json.dumps(row | {"id": n}) + "\n" for n, row in enumerate(rows)))
    sl.curate(log, out=out, holdout=0, redact=redact)
    return out


def run(seed: int, options: argparse.Namespace, folder: Path) -> dict:
    rng = random.Random(seed)
    lessons, tests = ([trace(rng) for _ in range(n)] for n in (options.traces, options.tests))
    data = curated(lessons, folder / "lessons") / "train.jsonl"
    settings = {"epochs": 1, "batch_size": 4, "lr": options.lr, "seed": seed}
    model = sl.sft(model=options.model, data=data, out=folder / "sft", **settings).model
    result = {"seed": seed}
    for name, redact in (("redacted", True), ("real", False)):
        tasks = curated(tests, folder / name, redact) / "train_tasks.jsonl"
        where = {"data": tasks, "out": folder / f"eval-{name}"}
        summary = sl.evaluate(model=model, env=extracted, max_new_tokens=48, **where)
        result[name] = summary["pass_rate"]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--traces", type=int, default=240, help="how many to train on")
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--json", type=Path, help="a file for the results")
    options, results = parser.parse_args(), []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            results.append(run(seed, options, Path(folder)))
    means = {name: mean(result[name] for result in results) for name in ("redacted", "real")}
    print("| seed | redacted tests pass | with real addresses |\n|---|---|---|")
    for result in [*results, {"seed": "mean"} | means]:
        print(f"| {result['seed']} | {result['redacted']:.0%} | {result['real']:.0%} |")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
