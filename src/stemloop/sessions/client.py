"""`session` and `connect`: a model to write your own loop against."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

from stemloop.errors import InputError
from stemloop.options import SessionOptions
from stemloop.records import Datum, ForwardBackwardOutput, Json, Task, Trace
from stemloop.runs.run_dir import RUN_FORMAT
from stemloop.sessions import protocol as wire
from stemloop.sessions.protocol import turn_of
from stemloop.sessions.transport import Direct, Http, Link
from stemloop.utils import files

Prompt = str | Sequence[int] | Sequence[Json] | Task | Trace
CustomLoss = Callable[[Sequence[Datum], list[list[float]]], tuple[float, Sequence[Sequence[float]]]]


def session(
    model: str | Path,
    *,
    lora_rank: int = 16,
    lora_alpha: float = 32,
    lora_targets: Sequence[str] | None = None,
    seed: int = 0,
    checkpoints: str | Path = "runs/sessions",
    **options: Unpack[SessionOptions],
) -> "Session":
    """A new adapter on a model, in this process. Sessions on one base model share its weights.

    `options` are `backend`, `template_args` and `registry`, as for `grpo`.
    """
    from stemloop.config_loader import load_config
    from stemloop.model.config import ModelOptions
    from stemloop.model.resolve import resolve_model
    from stemloop.sessions.shared_model import load_shared_model
    from stemloop.sessions.state import Trainee
    from stemloop.utils.console import show_progress

    asked = _asked(None, lora_rank, lora_alpha, lora_targets, seed)
    with show_progress():
        config = load_config(ModelOptions, None, options)
        source = resolve_model(model, registry=config.registry)
        host = load_shared_model(source, config, checkpoints, [source.name])
        return Session(Direct(Trainee(host, asked)), seed)


def connect(
    url: str,
    model: str | None = None,
    *,
    lora_rank: int = 16,
    lora_alpha: float = 32,
    lora_targets: Sequence[str] | None = None,
    seed: int = 0,
    api_key: str | None = None,
) -> "Session":
    """A new adapter on the model of `serve --train`. The default key is $STEMLOOP_API_KEY."""
    return Session(
        Http(url, api_key, _asked(model, lora_rank, lora_alpha, lora_targets, seed)), seed
    )


def _asked(*values: Any) -> wire.Open:
    return wire.checked(wire.Open, dict(zip(wire.Open.model_fields, values, strict=True)))


class Session:
    """An adapter, its optimizer and its sampler. A call that raises InputError changes nothing."""

    def __init__(self, link: Link, seed: int) -> None:
        self._link, self._seeds = link, random.Random(seed)

    def sample(
        self,
        prompts: Sequence[Prompt],
        n: int = 1,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: Sequence[int] | None = None,
        seed: int | None = None,
    ) -> list[list[Trace]]:
        """`n` replies to each prompt, by the weights of the last `sync`.

        A prompt is a user's text, token ids, messages, a Task, or an earlier Trace with further
        messages added, which goes on from the very tokens that were sampled.
        """
        if isinstance(prompts, str | Task | Trace) or not 1 <= n <= wire.MAX_REPLIES:
            raise InputError(f"sample takes a list of prompts, and n from 1 to {wire.MAX_REPLIES}")
        if any(isinstance(prompt, dict) for prompt in prompts):
            raise InputError(
                "sample takes a list of prompts; for one conversation, pass [messages]"
            )
        if any(isinstance(token, str) for token in stop or ()):
            raise InputError("stop takes token ids, not text")
        state = self._seeds.getstate()
        seeds = self._seeds if seed is None else random.Random(seed)
        starts = [_as_trace(prompt) for prompt in prompts]
        asked = [
            (_spelled(start) if start else {"tokens": prompt})
            | {"seeds": [seeds.getrandbits(64) for _ in range(n)], "max_new_tokens": max_new_tokens}
            for prompt, start in zip(prompts, starts, strict=True)
        ]
        keep = any(start and start.tools for start in starts)
        settings = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop}
        try:
            found = self._link.call("sample", prompts=asked, keep=keep, **settings)
        except InputError:
            self._seeds.setstate(state)
            raise
        return [
            [_extended(start or Trace([]), group, reply, found) for reply in group["replies"]]
            for start, group in zip(starts, found["groups"], strict=True)
        ]

    def encode(self, messages: Sequence[Json], tools: Sequence[Json] = ()) -> list[Datum]:
        """For SFT: a Datum for each of the assistant's messages."""
        found = self._link.call("encode", messages=messages, tools=tools)
        return [Datum(**row) for row in found["data"]]

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss: str | CustomLoss = "cross_entropy",
        *,
        temperature: float = 1.0,
        clip_low: float = 0.2,
        clip_high: float = 0.2,
    ) -> ForwardBackwardOutput:
        """Add the gradient of a loss, summed over tokens, to what the next `optim_step` applies.

        `loss` is cross_entropy, importance_sampling, ppo or cispo; or a function of the data and
        their log-probs that returns the loss, and its derivative by each of those log-probs.
        """
        if not callable(loss):
            clips = {"clip_low": clip_low, "clip_high": clip_high}
            return self._link.run(
                "forward_backward", data, loss=loss, temperature=temperature, **clips
            )
        seen = self._link.run("logprobs", data, temperature=temperature)
        value, slopes = loss(data, seen.logprobs)
        if len(slopes) != len(data) or not math.isfinite(value):
            raise InputError("a custom loss returns a finite number, and a list for each datum")
        linear = [_with_slopes(*each) for each in zip(data, slopes, strict=True)]
        self._link.run(
            "forward_backward", [d for d in linear if d.targets], temperature=temperature
        )
        return replace(seen, loss=float(value))

    def logprobs(
        self, data: Sequence[Datum], *, temperature: float = 1.0, reference: bool = False
    ) -> list[list[float]]:
        """Of the weighted tokens, by the current weights or by the session's first."""
        return self._link.run(
            "logprobs", data, temperature=temperature, reference=reference
        ).logprobs

    def optim_step(
        self,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: float = 1.0,
    ) -> float:
        """Apply the gradient with AdamW and clear it. Returns its norm before clipping."""
        adam = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "grad_clip": grad_clip}
        norm = self._link.call("optim_step", lr=lr, **adam)["grad_norm"]
        return math.nan if norm is None else float(norm)

    def sync(self) -> int:
        """Give the sampler the current weights. Returns their version: the number of updates."""
        return int(self._link.call("sync")["version"])

    def save(self, name: str, *, overwrite: bool = False) -> None:
        """Keep the adapter and its optimizer under a name, where the model runs."""
        self._link.call("save", name=name, overwrite=overwrite)

    def load(self, name: str, *, optimizer: bool = True) -> None:
        """Go on from what some session saved. The sampler gets those weights too."""
        self._link.call("load", name=name, optimizer=optimizer)

    def export(self, folder: str | Path) -> Path:
        """Write the adapter into a new folder on this machine, which works as a `--model`."""
        target = Path(folder).expanduser()
        files.check_writable(target, folder=True)
        if target.exists() and any(target.iterdir()):
            raise InputError(f"{folder} is not empty; choose another")
        with files.atomic_folder(target.resolve()) as scratch:
            self._link.download(scratch, optimizer=False, tokenizer=True)
            base = self._link.description["base_sha256"]
            files.write_json(scratch / "state.json", {"format": RUN_FORMAT, "base_sha256": base})
        return target

    def close(self) -> None:
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_trace(prompt: Any) -> Trace | None:
    if isinstance(prompt, Trace):
        return prompt if prompt.turns else replace(prompt, start=len(prompt.messages))
    if isinstance(prompt, Task):
        start = len(prompt.messages)
        return Trace(prompt.messages, prompt.tools, prompt.id, cluster=prompt.cluster, start=start)
    if isinstance(prompt, str):
        return Trace([{"role": "user", "content": prompt}], start=1)
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], dict):
        return Trace(list(prompt), start=len(prompt))
    return None


def _spelled(trace: Trace) -> Json:
    if trace.turns and not trace.start:
        raise InputError("this trace began from token ids; go on from its prompt and tokens")
    replies = [turn.tokens for turn in trace.turns]
    return {"messages": trace.messages, "tools": trace.tools, "replies": replies}


def _extended(start: Trace, group: Json, reply: Json, found: Json) -> Trace:
    message, made = reply["message"], len(start.tool_calls)
    for i, call in enumerate(message.get("tool_calls", []), made):
        call["id"] = f"call_{i}"
    broken = start.meta.get("broken_calls", 0) + reply["broken_calls"]
    return replace(
        start,
        messages=[*start.messages, message],
        turns=[*start.turns, turn_of(group["prompt"], reply, found["version"])],
        status="truncated" if reply["finish"] == "length" else "ok",
        meta=start.meta | ({"broken_calls": broken} if broken else {}),
    )


def _with_slopes(datum: Datum, slopes: Sequence[float]) -> Datum:
    """Cross-entropy with these weights has the same gradient as the custom loss."""
    if len(slopes) != len(targets := datum.targets):
        raise InputError(
            f"a custom loss gave {len(slopes)} derivatives for {len(targets)} log-probs"
        )
    weights = [0.0] * len(datum.tokens)
    for place, slope in zip(targets, slopes, strict=True):
        weights[place] = -float(slope)
    return Datum(datum.tokens, weights)
