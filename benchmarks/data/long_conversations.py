"""CPU time to prepare one long conversation for SFT. See docs/benchmarks.md.

`--beside` is the src folder of another checkout, whose tokens and masks must be the same.
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

WORDS = ["please", "check", "my", "order", "it", "was", "sent", "on", "Monday", "thanks", "42"]


def measure(model: str, template: str | None, turns: int) -> dict:
    from transformers import AutoTokenizer

    from stemloop.chat.template import ChatFormat
    from stemloop.model.resolve import resolve_model
    from stemloop.records import Task
    from stemloop.train.sft import SftExample

    tokenizer = AutoTokenizer.from_pretrained(resolve_model(model).tokenizer_folder)
    if template:
        folder = Path(find_spec("trl").origin).parent / "chat_templates"
        tokenizer.chat_template = (folder / f"{template}.jinja").read_text()
    chat, rng, seconds = ChatFormat(tokenizer, uses_tools=False), random.Random(0), []
    for _ in range(max(500 // turns, 1)):  # the best of several, for short ones
        messages = [
            {"role": role, "content": " ".join(rng.choices(WORDS, k=10))}
            for role in ["user", "assistant"] * turns
        ]
        task = Task("0", messages, info={"trained": list(range(1, 2 * turns, 2))})
        began = time.process_time()
        rows = SftExample.of(task, chat).rows
        seconds.append(time.process_time() - began)
    digest = hashlib.sha256()
    for tokens, mask in rows:
        digest.update(bytes(tokens) + mask)
    size = {"rows": len(rows), "tokens": sum(len(tokens) for tokens, _ in rows)}
    return {"turns": turns, **size, "seconds": round(min(seconds), 4), "hash": digest.hexdigest()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", help="one of TRL's, such as qwen3, in place of the model's")
    parser.add_argument("--turns", type=int, nargs="+", default=[10, 100, 1000, 4000])
    parser.add_argument("--beside", help="the src folder of another checkout")
    args = parser.parse_args()
    for turns in args.turns:
        ours = measure(args.model, args.template, turns)
        if args.beside:
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                "--model",
                args.model,
                "--turns",
                str(turns),
            ]
            command += ["--template", args.template] if args.template else []
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": args.beside})
            theirs = json.loads(output)
            if ours["hash"] != theirs["hash"]:
                sys.exit(f"the two checkouts give different tokens at {turns} turns")
            ours["seconds_beside"] = theirs["seconds"]
        print(json.dumps(ours), flush=True)


if __name__ == "__main__":
    main()
