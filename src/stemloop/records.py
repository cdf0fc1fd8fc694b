"""The records that pass between layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
TRACE_FORMAT = 1


@dataclass(frozen=True)
class Task:
    """A prompt, the tools on offer, and `info`, which only rewards see."""

    id: str
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    info: Json = field(default_factory=dict)
    cluster: str | None = None


@dataclass(frozen=True)
class Turn:
    """One reply as it was sampled. `tokens` includes the stop token, if one was reached.

    `versions` has the weights' version for each token, and `version` is the oldest.
    """

    prompt: Sequence[int]
    tokens: Sequence[int]
    logprobs: Sequence[float]
    finish: Literal["stop", "length"]
    version: int
    versions: Sequence[int] = ()


@dataclass(frozen=True)
class Trace:
    """A conversation and its grades. The prompt is `messages[:start]`.

    The status is "failed" if a reward or tool raised or hung; `reward` is then the lowest there is.
    It is "error" if the episode is masked, as when a service is down; `reward` is then None, as it
    is before scoring.
    """

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    task_id: str | None = None
    group_id: str | None = None
    cluster: str | None = None
    turns: list[Turn] = field(default_factory=list)
    scores: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    passed: bool = False
    status: Literal["ok", "truncated", "failed", "error"] = "ok"
    meta: Json = field(default_factory=dict)
    start: int = 0

    @property
    def graded(self) -> bool:
        """Whether every reward gave it a score."""
        return self.reward is not None and self.status != "failed"

    @property
    def reply(self) -> str:
        """The text of the model's last message, reasoning included, tool calls left out."""
        own = (m for m in reversed(self.messages[self.start :]) if m["role"] == "assistant")
        return str(next(own, {}).get("content") or "")

    @property
    def tool_calls(self) -> list[Json]:
        """Every call that the model made, in order, each as {"name", "arguments"}."""
        own = self.messages[self.start :]
        return [call["function"] for m in own for call in m.get("tool_calls") or []]

    @property
    def tool_results(self) -> list[str | None]:
        """The text that answered each of `tool_calls`, or None where nothing did."""
        results: list[str | None] = []
        waiting: dict[int, Any] = {}
        for message in self.messages[self.start :]:
            if message["role"] == "assistant":
                calls = message.get("tool_calls") or []
                waiting = {i: call.get("id") for i, call in enumerate(calls, len(results))}
                results += [None] * len(calls)
            elif message["role"] == "tool" and waiting:
                own = [i for i, key in waiting.items() if key == message.get("tool_call_id")]
                del waiting[index := min(own or waiting)]
                results[index] = message["content"]
        return results


@dataclass(frozen=True)
class Request:
    """One prompt to sample from, once per seed."""

    prompt: Sequence[int]
    seeds: Sequence[int]


@dataclass(frozen=True)
class SamplingParams:
    """How to sample. Temperature 0 is greedy. Log-probs are those before `top_p` or `top_k` cut."""

    max_new_tokens: int
    temperature: float
    stop: frozenset[int]
    keep_kv_cache: bool = False  # whether a later prompt is likely to extend the reply
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_logprobs: int = 0  # how many of the likeliest tokens to record at each place

    @property
    def shape(self) -> tuple[float, float, int]:
        """What turns logits into the distribution that is drawn from."""
        return self.temperature, self.top_p, self.top_k


@dataclass(frozen=True)
class Datum:
    """One training sequence.

    `weights[i]` is the weight of predicting `tokens[i]`, so `weights[0]` is 0. The log-prob
    fields hold one value per target, that is, per token of non-zero weight. So may `advantage`.
    """

    tokens: Sequence[int]
    weights: Sequence[float]
    advantage: float | Sequence[float] = 0.0
    sampler_logprobs: Sequence[float] | None = None
    old_logprobs: Sequence[float] | None = None
    reference_logprobs: Sequence[float] | None = None
    teacher_logprobs: Sequence[float] | None = None

    @classmethod
    def of(cls, turn: Turn, advantage: float = 0.0, weight: float = 1.0) -> "Datum":
        """A sampled reply after its prompt, with `weight` on each of the reply's tokens."""
        weights = [0.0] * len(turn.prompt) + [weight] * len(turn.tokens)
        return cls([*turn.prompt, *turn.tokens], weights, advantage, turn.logprobs or None)

    @property
    def _labels(self) -> Sequence[int]:
        """What is predicted at each place."""
        return self.tokens

    @property
    def targets(self) -> list[int]:
        return [i for i, weight in enumerate(self.weights) if weight]


@dataclass(frozen=True)
class ForwardBackwardOutput:
    """What a pass over some data found, and the tokens it ran without and with sharing."""

    loss: float
    logprobs: list[list[float]]
    flat_tokens: int
    computed_tokens: int


@dataclass(frozen=True)
class AdamParams:
    """The settings of one AdamW update."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    grad_clip: float = 1.0
