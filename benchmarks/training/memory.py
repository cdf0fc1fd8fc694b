"""`plan`'s estimate beside the peak memory of real runs, each in a fresh process. Linux only.

The baseline, which is subtracted, is the peak of the same run with a model of almost no size.
"""

import argparse
import json
import re
import resource
import tempfile
from pathlib import Path

import psutil

import stemloop
from benchmarks.common.isolated import isolated
from benchmarks.common.workloads import noise
from stemloop.utils.files import write_jsonl

EPISODES, STEM, TAIL = 8, 384, 48  # the tails fill a pack of 384, which is the worst case for it
KEYS = ["model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"]
KEYS += ["num_attention_heads", "num_key_value_heads"]
EMPTY = dict(zip(KEYS, ("llama", 8, 8, 1, 8, 1, 1), strict=True))
RANDOM = dict(zip(KEYS, ("qwen3", 384, 1536, 12, 64, 6, 2), strict=True))
SETTINGS = {
    "LoRA": {},
    "LoRA, budget 96": {"backend.token_budget": 96},
    "LoRA, checkpointing": {"backend.gradient_checkpointing": True},
    "LoRA, fp32": {"backend.dtype": "float32"},
    "LoRA, no shared prefix": {"shared": False},
    "full weights": {"lora.rank": 0},
    "GRPO, LoRA": {"command": "grpo"},
    "LoRA, 2 ranks": {"backend.workers": 2},
    "full weights, 2 ranks": {"backend.workers": 2, "lora.rank": 0},
}


def run(model: str, setting: dict, cap: float, empty: bool) -> tuple[dict, float]:
    """Two steps, so that the optimizer exists. Gives the options, and the largest rank's peak."""
    from transformers import AutoTokenizer

    if setting["backend.device"] == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e9),) * 2)
    options = {"steps": 2, "save_every": 0, "backend.token_budget": EPISODES * TAIL} | setting
    command, shared = options.pop("command", "sft"), options.pop("shared", True)
    tokenizer = AutoTokenizer.from_pretrained(model)

    def length(chat: list[dict]) -> int:
        asks = chat[-1]["role"] == "user"
        return len(tokenizer.apply_chat_template(chat, add_generation_prompt=asks)["input_ids"])

    def chat_of(start: str, fork: str, size: int, reply: int) -> list[dict]:
        """Of about `size` tokens before `fork`, and `reply` after it."""
        per_word = len(tokenizer(" a" * 64, add_special_tokens=False).input_ids) // 64
        chat = [{"role": "system", "content": start + " a" * (size // per_word)}]
        chat.append({"role": "user", "content": fork})
        answer = {"role": "assistant", "content": "a" + " a" * (reply // per_word)}
        return [*chat, answer] if reply else chat

    stem, tail = (1, 13) if empty else (STEM, TAIL)
    if command == "sft":
        chats = [chat_of("" if shared else x, x, stem, tail - 12) for x in "ABCDEFGH"]
        options |= {"batch_size": EPISODES, "max_episode_tokens": max(map(length, chats)) + 2}
        if not shared:
            options["batch_size"] = 2  # every row is a whole pass
    else:
        chats = [chat_of("", "Tell a long story.", stem, 0)]
        options |= {"prompts_per_step": 1, "group_size": EPISODES, "max_new_tokens": tail}
        options["max_prompt_tokens"] = length(chats[0]) + 2

    peaks = [0.0]
    with tempfile.TemporaryDirectory() as scratch:
        write_jsonl(data := Path(scratch, "data.jsonl"), [{"messages": chat} for chat in chats])
        getattr(stemloop, command)(
            model=_random(EMPTY, model, scratch) if empty else model,
            data=data,
            out=Path(scratch, "run"),
            on_step=lambda _: peaks.extend(map(_peak, psutil.Process().children())),
            **({"env": lambda task, trace: noise(trace.reply)} if command == "grpo" else {}),
            **options,
        )
    return options | {"command": command}, max(peaks)


def _peak(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(found[1]) * 1024 / 1e9 if (found := re.search(r"VmHWM:\s*(\d+)", status)) else 0


def _random(sizes: dict, tokenizer_of: str, scratch: str) -> str:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer, folder = AutoTokenizer.from_pretrained(tokenizer_of), f"{scratch}/model"
    config = AutoConfig.for_model(**sizes, vocab_size=len(tokenizer), tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def measure(model: str, setting: dict, cap: float, empty: bool = False) -> tuple[dict, float]:
    (options, rank), own = isolated(run, model, setting, cap, empty)
    return options, rank if "backend.workers" in setting else own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=list(SETTINGS))
    parser.add_argument("--cap", type=float, default=10, help="GB for each process, on the CPU")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--random", action="store_true", help="a Qwen3 with --model's tokenizer")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.random:
            args.model, _ = isolated(_random, RANDOM, args.model, scratch)
        compare(args)


def compare(args: argparse.Namespace) -> None:
    baselines, results = {}, {}
    print("| setting | estimate GB | measured GB | error |\n|---|---|---|---|")
    for name in args.settings:
        setting = SETTINGS[name] | {"backend.device": args.device}
        place = {
            key: setting[key] for key in ("backend.device", "backend.workers") & setting.keys()
        }
        if args.device == "cuda":  # torch counts its tensors, but only in this process
            if len(place) > 1:
                continue
            baselines[len(place)] = 0.0
        if len(place) not in baselines:
            baselines[len(place)] = measure(args.model, place, args.cap, empty=True)[1]
        options, peak = measure(args.model, setting, args.cap)
        (role,) = stemloop.plan(model=args.model, **options)["stages"][0]["roles"]
        estimate = role["gigabytes"] - role["parts"].get("runtime", 0)
        measured = peak - baselines[len(place)]
        results[name] = {"estimate": estimate, "measured": measured, "peak": peak, **role}
        error = estimate / measured - 1
        print(f"| {name} | {estimate:.2f} | {measured:.2f} | {error:+.0%} |", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
