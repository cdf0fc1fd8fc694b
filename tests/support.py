"""Tiny random models, and other things that several test files use."""

import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import httpx2
import pytest
import torch
from tiny_models import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from stemloop.chat.template import ChatFormat
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.fused_layer import fuse_layers
from stemloop.model.loading import load_policy
from stemloop.model.prefix_tree import common_prefix_length
from stemloop.model.resolve import resolve_model
from stemloop.records import Datum

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def missing(reason):
    """Skip for want of something that CI must have."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def byte_tokenizer(template=CHATML, special=()):
    names = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*names[:2], *special])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=names[1], pad_token=names[1], chat_template=template
    )


def chat_of(name, special=(), **options):
    """A real template, from the copies that TRL ships, over a byte tokenizer."""
    text = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(text, special)
    tokenizer.bos_token = "<|im_start|>"
    return ChatFormat(tokenizer, **options)


def save_tiny(folder, family, seed=0, **changes):
    torch.manual_seed(seed)
    model = tiny_model(family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def assert_same_turns(turns, expected):
    """One draw may fall between two neighbouring tokens, where rounding decides which it is."""
    parted = 0
    for ours, theirs in zip(turns, expected, strict=True):
        if parted and list(ours.prompt) != list(theirs.prompt):
            continue
        same = common_prefix_length(ours.tokens, theirs.tokens)
        assert ours.logprobs[:same] == pytest.approx(theirs.logprobs[:same], abs=1e-4)
        if ours.tokens == theirs.tokens:
            assert ours.finish == theirs.finish
        else:
            parted += 1
            assert parted == 1 and abs(ours.tokens[same] - theirs.tokens[same]) <= 2


def policy_of(model, rank=4, trained=True, **backend):
    """With `trained`, the adapter is not zero, so that all of it has a gradient."""
    source = resolve_model(str(model))
    tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder)
    settings = BackendConfig(**{"device": "cpu", **backend})
    policy = load_policy(source, tokenizer, settings, LoraConfig(rank=rank, alpha=2 * rank or 1))
    generator = torch.Generator().manual_seed(1)
    for name, parameter in policy.trained_parameters().items():
        if trained and "lora_B" in name:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.02)
    return policy


def eager_attention(layer, q, k, v, mask):
    """`fused_attention` in plain torch, for a CPU, where FlexAttention has no backward pass."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = layer.cap(q @ k.mT * layer.scale).float().masked_fill(~to_dense_mask(mask), -1e30)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand_as(scores[..., :1])], -1)
    return scores.softmax(-1)[..., : v.shape[2]].to(v.dtype) @ v


def to_dense_mask(mask):
    """[queries, keys], as the kernel sees it: `mask_mod` applies only in partial blocks."""

    rows, keys_in_block = mask.BLOCK_SIZE

    def expand(counts, columns):
        listed = torch.arange(columns.shape[-1], device=columns.device) < counts[0, 0, :, None]
        blocks = torch.zeros_like(listed).scatter_(1, columns[0, 0].long(), listed)
        return blocks.repeat_interleave(rows, 0).repeat_interleave(keys_in_block, 1)

    queries, keys = (torch.arange(n, device=mask.kv_indices.device) for n in mask.seq_lengths)
    from_mask_mod = mask.mask_mod(keys[0], keys[0], queries[:, None], keys)
    partial = expand(mask.kv_num_blocks, mask.kv_indices)
    return expand(mask.full_kv_num_blocks, mask.full_kv_indices) | partial & from_mask_mod


def as_on_a_gpu(policy):
    """With the GPU's path, as far as a CPU can run it: see the `gpu_stand_ins` fixture."""
    policy = replace(policy, gpu_kernels=True)
    assert fuse_layers(policy) == policy.is_fused
    return policy


def operators(work):
    """The names of the torch operators and autograd functions that `work` runs."""
    with torch.profiler.profile() as profile:
        work()
    return [event.name for event in profile.events()]


def plain_logprobs(model, datum, temperature=1.0):
    """By transformers alone, one sequence at a time."""
    ids = torch.tensor([list(datum.tokens)])
    logits = model(input_ids=ids[:, : datum.targets[-1]]).logits[0]
    logprobs = (logits.float() / temperature).log_softmax(-1)
    spots = torch.tensor(datum.targets)
    return logprobs[spots - 1, ids[0, spots]]


def datum_of(turn):
    weights = [0.0] * len(turn.prompt) + [1.0] * len(turn.tokens)
    return Datum([*turn.prompt, *turn.tokens], weights)


def branching_data(seed=0, stem=9):
    """A stem, prompts below it, and replies that fork, repeat and contain one another."""
    rng = random.Random(seed)

    def some(low, high, kinds=200):
        return [rng.randrange(2, 2 + kinds) for _ in range(rng.randint(low, high))]

    system = some(stem, stem)
    data = []
    for prompt in [system + some(1, 6), system + some(1, 6), system, some(1, 3)]:
        replies = [some(1, 9, kinds=2) for _ in range(3)]
        for reply in [*replies, replies[0], replies[1] + some(2, 2)]:
            weights = [0.0] * len(prompt) + [rng.choice([0.0, 0.5, 1.0]) for _ in reply]
            weights[-1] = 1.0
            data.append(Datum(prompt + reply, weights, advantage=rng.uniform(-1, 1)))
    return data


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def noise(task, trace):
    return zlib.crc32(bytes(str(trace.turns[0].tokens), "ascii")) / 2**32


def untimed(rows):
    return [{k: v for k, v in row.items() if not k.endswith("seconds")} for row in rows]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, ready_url, **options):
    """A server's process, once it answers. It and its children end with the block."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        deadline = time.monotonic() + 300
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "it did not start"
            with suppress(httpx2.TransportError):
                if httpx2.get(ready_url, trust_env=False).is_success:
                    break
            time.sleep(0.2)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_benchmark(name, *options):
    """What `python -m benchmarks.NAME` prints."""
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, options)]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def code_blocks(page, language=r"\w+"):
    """The fenced blocks of a Markdown file, in order, each as (language, text)."""
    pattern = rf"^```({language})\n(.*?)^```"
    return re.findall(pattern, (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def shell_commands(block):
    """Each command of a shell block, as a list of words."""
    lines = block.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
