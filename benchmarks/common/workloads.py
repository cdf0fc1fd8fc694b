"""The prompts, reward and sizes that both trainers are timed on."""

import json
import random
import zlib
from pathlib import Path

PROMPTS, GROUP, RANK, ALPHA, LR = 4, 8, 16, 32, 1e-5
NEW_TOKENS = {"mcq": 64, "agent": 48, "long": 192}
WORDS = ["order", "item", "return", "price", "when", "the", "is", "late", "check", "a"]

Chat = list[dict[str, str]]

EXAM = (
    "You are sitting a medical entrance exam. Each question has four options, and exactly one of "
    "them is right. First work through the question step by step between <think> and </think>, "
    "ruling out the options that do not fit. Then give the letter of the best option, and nothing "
    "else, between <answer> and </answer>. Keep your reasoning short and to the point."
)


def noise(reply: str) -> float:
    """A reward that differs between replies, so that neither trainer can skip a group."""
    return zlib.crc32(reply.encode()) / 2**32


def prompts(workload: str, count: int, data: Path | None) -> list[Chat]:
    """Public rows from `data`, or without it generated ones of about the same lengths."""
    rng = random.Random(0)
    if workload == "long":
        ask = "Explain step by step, in detail, how to work out {} + {}."
        pairs = [(rng.randint(100, 999), rng.randint(100, 999)) for _ in range(count)]
        return [[{"role": "user", "content": ask.format(*pair)}] for pair in pairs]
    if data is None:
        system = EXAM if workload == "mcq" else filler(rng, 600)
        return [_chat(system, filler(rng, 50 if workload == "mcq" else 30)) for _ in range(count)]
    if workload == "agent":
        return [row["input"] for row in _head(data / "retail/retail_train.jsonl", count)]
    form = "{question}\nA. {opa}\nB. {opb}\nC. {opc}\nD. {opd}"
    return [_chat(EXAM, form.format(**row)) for row in _head(data / "medmcqa/train.jsonl", count)]


def _chat(system: str, user: str) -> Chat:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def filler(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def unshuffled(rows: list) -> list:
    """Such that a run takes them in the order given, as TRL does."""
    from stemloop.train.trainer import TaskOrder  # not at the top: a baseline may lack it

    order = TaskOrder(range(len(rows)), seed=0).take(len(rows))
    return [rows[order.index(i)] for i in range(len(rows))]


def write_rows(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def _head(path: Path, count: int) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()[:count]]
