"""The GPU benchmark's baseline: an `agent` step in plain transformers and peft, uncompiled."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks.common.workloads import ALPHA, RANK
from benchmarks.training.gpu_workloads import REPLY, Setup, agent_batch, timed
from stemloop.records import Datum

MICRO_BATCHES = (4, 8)  # 16 rows need more than 80 GB


def generate(model: peft.PeftModel, data: list[Datum], merged: bool) -> None:
    ids = torch.tensor([datum.tokens[:-REPLY] for datum in data], device=model.device)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": REPLY}
    if merged:
        model.merge_adapter()
    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    if merged:
        model.unmerge_adapter()


def backward(model: peft.PeftModel, data: list[Datum], rows: int, autocast: bool) -> list:
    """Equal lengths need no mask, so SDPA takes its causal kernel. Only replies get logits."""
    logprobs, device = [], model.device
    for start in range(0, len(data), rows):
        part = data[start : start + rows]
        ids = torch.tensor([datum.tokens for datum in part], device=device)
        advantages = torch.tensor([[datum.advantage] for datum in part], device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=REPLY).logits
        own = logits.float().log_softmax(-1).gather(2, ids[:, -REPLY:, None])[..., 0]
        (-advantages * (own - own.detach()).exp()).sum().backward()
        logprobs.append(own.detach())
    return torch.cat(logprobs).tolist()


def plain(setup: Setup) -> Iterator[tuple[str, dict]]:
    """The fastest way to generate, plus the fastest way to update."""
    base = AutoModelForCausalLM.from_pretrained(
        setup.folder, dtype="auto", device_map=setup.device, use_kernels=False
    )
    settings = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    model = peft.get_peft_model(base, settings)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A rate of 0 costs the same, and keeps the log-probs comparable with Stemloop's.
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
    batches = [agent_batch(setup, seed) for seed in range(1 + setup.repeats)]

    def sample(run: int, merged: bool) -> None:
        generate(model, batches[run], merged)

    def update(run: int, rows: int, autocast: bool) -> list[float]:
        optimizer.zero_grad()
        logprobs = backward(model, batches[run], rows, autocast)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return logprobs[0]

    def fastest(work, options: list[dict]) -> tuple[dict, list]:
        tried = []
        for option in options:
            with suppress(torch.OutOfMemoryError):
                timing, results = timed(partial(work, **option), setup.repeats)
                tried.append((timing | option, results))
        if not tried:
            raise torch.OutOfMemoryError("no setting of the plain step fits")
        return min(tried, key=lambda pair: pair[0]["seconds"])

    sampled, _ = fastest(sample, [{"merged": merged} for merged in (False, True)])
    options = [{"rows": rows, "autocast": on} for rows in MICRO_BATCHES for on in (False, True)]
    updated, logprobs = fastest(update, options[:1] if setup.tiny else options)
    seconds = sampled["seconds"] + updated["seconds"]
    parts = {"generate": sampled, "update": updated}
    yield "plain_step", {"seconds": seconds, "logprobs": logprobs[-1]} | parts
