"""Time the training pass and decoding on one GPU, with random weights. See docs/gpus.md."""

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import peft
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.common.workloads import ALPHA, GROUP, NEW_TOKENS, PROMPTS, RANK
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.loading import load_policy
from stemloop.model.policy import Policy
from stemloop.model.resolve import resolve_model
from stemloop.records import Datum, Request, SamplingParams
from stemloop.sampler.sampler import local_sampler

QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
TINY = QWEN3_4B | {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
STEM, QUESTION, REPLY = 620, 30, NEW_TOKENS["agent"]
MICRO_BATCHES = (2, 4, 8)
SPEED_UP, SHARE = 5, 0.4  # the targets
SIDES = {"stemloop": False, "stemloop, gpu_kernels": True}


def prompts(seed: int, count: int, vocabulary: int) -> list[list[int]]:
    rng = random.Random(seed)
    stem = rng.choices(range(vocabulary), k=STEM)
    return [stem + rng.choices(range(vocabulary), k=QUESTION) for _ in range(count)]


def batch(seed: int, vocabulary: int) -> list[Datum]:
    rng, weights = random.Random(-1 - seed), [0.0] * (STEM + QUESTION) + [1.0] * REPLY
    return [
        Datum(prompt + rng.choices(range(vocabulary), k=REPLY), weights, rng.uniform(-1, 1))
        for prompt in prompts(seed, PROMPTS, vocabulary)
        for _ in range(GROUP)
    ]


def tree_flops(policy: Policy, data: list[Datum]) -> float:
    """What a LoRA pass over the tree needs, forward and back. Padding and repeats don't count."""
    nodes: dict[tuple[int, int], int] = {}
    pairs, scored = 0, set()
    for datum in data:
        node = -1
        for depth, token in enumerate(datum.tokens[:-1], 1):
            pairs += depth * ((node, token) not in nodes)
            node = nodes.setdefault((node, token), len(nodes))
            if datum.weights[depth]:
                scored.add(node)
    config = policy.hf_model.config
    matrices = [p for p in policy.decoder.layers.parameters() if p.ndim == 2]
    per_node = sum((6 if p.requires_grad else 4) * p.numel() for p in matrices)
    per_pair = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    return (
        per_node * len(nodes) + 4 * policy.lm_head.weight.numel() * len(scored) + per_pair * pairs
    )


def timed(work: Callable[[int], object], repeats: int) -> dict:
    """`work` gets the number of the run. Run 0 compiles and records, and is given apart."""
    on_cuda, seconds = torch.cuda.is_initialized(), []
    wait = torch.cuda.synchronize if on_cuda else lambda: None
    gc.collect()
    if on_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for run in range(1 + repeats):
        wait()
        start = time.perf_counter()
        result = work(run)
        wait()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_cuda else None
    first, *rest = seconds
    return {"seconds": median(rest), "all": rest, "first": first, "peak_gb": peak, "result": result}


def plain_pass(model: peft.PeftModel, data: list[Datum], rows: int, autocast: bool) -> list:
    """Equal lengths need no mask, so SDPA takes its causal kernel. Only replies get logits."""
    logprobs, device = [], model.device
    model.zero_grad()
    for start in range(0, len(data), rows):
        ids = torch.tensor([d.tokens for d in data[start : start + rows]], device=device)
        advantages = torch.tensor(
            [[d.advantage] for d in data[start : start + rows]], device=device
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=REPLY).logits
        own = logits.float().log_softmax(-1).gather(2, ids[:, -REPLY:, None])[..., 0]
        (-advantages * (own - own.detach()).exp()).sum().backward()
        logprobs.append(own.detach())
    return torch.cat(logprobs).tolist()


def time_plain(folder: str, batches: list[list[Datum]], args: argparse.Namespace) -> dict:
    """The fastest of several settings."""
    base = AutoModelForCausalLM.from_pretrained(
        folder, dtype=args.dtype, device_map=args.device, use_kernels=False
    )
    settings = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    model, tried = peft.get_peft_model(base, settings), []

    def work(rows: int, autocast: bool, run: int) -> list:
        return plain_pass(model, batches[run], rows, autocast)

    options = [(rows, autocast) for rows in MICRO_BATCHES for autocast in (False, True)]
    for rows, autocast in options[:1] if args.tiny else options:
        try:
            timing = timed(partial(work, rows, autocast), args.repeats)
        except torch.OutOfMemoryError:
            print(f"A plain micro-batch of {rows} does not fit.", flush=True)
            continue
        tried.append(timing | {"micro_batch": rows, "autocast": autocast})
    if not tried:
        raise SystemExit("this GPU is too small for the plain pass")
    return min(tried, key=lambda timing: timing["seconds"])


def time_training(policy: Policy, batches: list[list[Datum]], repeats: int) -> dict:
    learner, loss = LocalLearner(policy), PolicyLoss(AlgoConfig())

    def work(run: int) -> object:
        policy.model.zero_grad()
        return learner.forward_backward(batches[run], loss, 1.0)

    timing = timed(work, repeats)
    done = timing["result"]
    return timing | {"result": done.logprobs, "tokens": done.computed_tokens}


def time_decoding(policy: Policy, count: int, length: int, repeats: int) -> dict:
    sampler, vocabulary = local_sampler(policy), len(policy.lm_head.weight)

    def work(run: int) -> int:
        asked = enumerate(prompts(run, count, vocabulary))
        requests = [Request(prompt, range(GROUP * i, GROUP * (i + 1))) for i, prompt in asked]
        groups = sampler.sample(requests, SamplingParams(length, 1.0, frozenset()))
        return sum(len(turn.tokens) for group in groups for turn in group)

    timing = timed(work, repeats)
    timing["tokens"] = timing.pop("result")
    return timing


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*names: str) -> None:
    print()
    line(*names, "median s", "range s", "first s", "peak GB")
    line(*["---"] * (len(names) + 4))


def row(timing: dict, *cells: object) -> None:
    span = f"{min(timing['all']):.3f}-{max(timing['all']):.3f}"
    peak = "-" if timing["peak_gb"] is None else f"{timing['peak_gb']:.1f}"
    line(*cells, f"{timing['seconds']:.3f}", span, f"{timing['first']:.1f}", peak)


def measure(folder: str, args: argparse.Namespace) -> dict:
    config = Qwen3Config(**(TINY if args.tiny else QWEN3_4B))
    torch.manual_seed(0)
    with torch.device(args.device):
        AutoModelForCausalLM.from_config(config, dtype=args.dtype).save_pretrained(folder)
    batches = [batch(run, config.vocab_size) for run in range(1 + args.repeats)]
    plain = time_plain(folder, batches, args)
    expected, flat = torch.tensor(plain.pop("result")), sum(d.targets[-1] for d in batches[-1])
    results = {"training": {"plain": plain | {"tokens": flat}}, "decoding": {}}

    backend = BackendConfig(device=args.device, dtype=args.dtype)
    policy = load_policy(resolve_model(folder), None, backend, LoraConfig(rank=RANK, alpha=ALPHA))
    results["flops"] = flops = tree_flops(policy, batches[-1])
    heading("training pass", "tokens run", "speed-up", "share of peak", "mean log-prob gap")
    name = f"transformers + peft, {plain['micro_batch']} rows" + ", autocast" * plain["autocast"]
    row(plain, name, flat, "-", "-", "-")
    for name, kernels in SIDES.items():
        own = time_training(replace(policy, gpu_kernels=kernels), batches, args.repeats)
        gap = float((torch.tensor(own.pop("result")) - expected).abs().mean())
        speed_up, share = plain["seconds"] / own["seconds"], flops / own["seconds"] / args.peak
        results["training"][name] = own | {"speed_up": speed_up, "share": share, "gap": gap}
        row(own, name, own["tokens"], f"{speed_up:.1f}x", f"{share:.1%}", f"{gap:.4f}")
    print(f"\nThe targets, on an H100, are {SPEED_UP}x and {SHARE:.0%}.")

    heading("decoding", "replies x tokens", "tokens/s")
    for count, length in [(PROMPTS, 4)] if args.tiny else [(PROMPTS, REPLY), (32, 128)]:
        for name, kernels in SIDES.items():
            own = time_decoding(replace(policy, gpu_kernels=kernels), count, length, args.repeats)
            size = f"{count * GROUP} x {length}"
            results["decoding"][f"{name}, {size}"] = own
            row(own, name, size, f"{own['tokens'] / own['seconds']:.0f}")
    return results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check this script on the CPU")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, after a first one")
    parser.add_argument("--peak-tflops", type=float, default=989, help="dense bf16; an H100 SXM's")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args(argv)
    if args.repeats < 1 or not args.peak_tflops > 0:
        parser.error("--repeats and --peak-tflops must be above 0")
    if not args.tiny and not torch.cuda.is_available():
        parser.error("no CUDA device; --tiny checks the script on the CPU")
    args.device, args.dtype = ("cpu", "float32") if args.tiny else ("cuda", "bfloat16")
    args.peak = args.peak_tflops * 1e12
    machine = "CPU (these times mean nothing)" if args.tiny else torch.cuda.get_device_name()
    print(f"{machine}, torch {torch.__version__}, peak taken as {args.peak_tflops:g} TFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        results = {"machine": machine, **measure(folder, args)}
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
