"""The records that all packages share: tasks, traces, and what samplers and learners exchange."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]  # a JSON object that comes from outside, or goes there
TRACE_FORMAT = 1
MAX_GRAMMAR_CHARS = 2_000_000


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a reply into its reasoning, with tags, and its answer, which may be empty."""
    head, tag, tail = text.partition("</think>")
    if not tag:
        return (text, "") if text.lstrip().startswith("<think>") else ("", text)
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return "", text  # the tag is inside a string
    return head + tag, tail


@dataclass(frozen=True)
class Task:
    """One problem to solve: a prompt in `messages`, and the schemas of the `tools` it may call.

    `info` holds the row's other fields, such as the right answer. The model never sees it. Tasks
    with the same `cluster` are paraphrases, which statistics count as one observation.
    """

    id: str
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    info: Json = field(default_factory=dict)
    cluster: str | None = None


@dataclass(frozen=True)
class Turn:
    """One reply as token ids, exactly as it was sampled, with each token's log-prob.

    `tokens` includes the stop token, if one was reached. `versions` says which version of the
    weights sampled each token, and `version` is the oldest of them. If the reply was sampled under
    a `grammar`, its log-probs are those among the tokens that the grammar allowed.
    """

    prompt: Sequence[int]
    tokens: Sequence[int]
    logprobs: Sequence[float]
    finish: Literal["stop", "length"]
    version: int
    versions: Sequence[int] = ()
    grammar: str | None = field(default=None, repr=False)

    @property
    def grammar_spans(self) -> tuple["GrammarSpan", ...]:
        """Where its grammar applies, in a sequence that starts with its prompt."""
        start, stop = len(self.prompt), len(self.prompt) + len(self.tokens)
        return (GrammarSpan(start, stop, self.grammar),) if self.grammar else ()


@dataclass(frozen=True)
class GrammarSpan:
    """The tokens `[start:stop]` of a sequence, which were sampled under `grammar`."""

    start: int
    stop: int
    grammar: str = field(repr=False)


@dataclass(frozen=True)
class Trace:
    """A conversation and its grades, from a log or an episode. The prompt is `messages[:start]`.

    `scores` has each named reward, and `reward` is their weighted sum, or None before scoring.
    `status` is "truncated" if the episode hit a limit. It is "failed" if a reward or tool raised
    or hung, which gets the lowest reward. It is "error" if the model was not at fault, as when a
    service is down. Such an episode is masked: it has no reward and is not trained on.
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
        """Whether every reward function scored this trace."""
        return self.reward is not None and self.status != "failed"

    @property
    def reply(self) -> str:
        """The text of the model's last message, with its reasoning but without its tool calls."""
        replies = (m for m in reversed(self.messages[self.start :]) if m["role"] == "assistant")
        return str(next(replies, {}).get("content") or "")

    @property
    def answer(self) -> str:
        """`reply` without its reasoning and outer spaces. Empty if the reasoning never ended."""
        return split_reasoning(self.reply)[1].strip()

    @property
    def tool_calls(self) -> list[Json]:
        """Every call that the model made, in order, each as {"name", "arguments"}."""
        messages = self.messages[self.start :]
        return [call["function"] for m in messages for call in m.get("tool_calls") or []]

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
                matching = [i for i, key in waiting.items() if key == message.get("tool_call_id")]
                del waiting[index := min(matching or waiting)]
                results[index] = message["content"]
        return results


@dataclass(frozen=True)
class Request:
    """One prompt to sample from, once per seed."""

    prompt: Sequence[int]
    seeds: Sequence[int]


@dataclass(frozen=True)
class SamplingParams:
    """How to sample. Temperature 0 is greedy. Log-probs are taken before `top_p` and `top_k`.

    `grammar`, from `reply_grammar`, masks the tokens that may not come next. The penalties lower
    the logit of each token that the reply already holds: once, and for each time. `logit_bias` has
    (token, what to add to its logit). All of them apply before temperature.
    """

    max_new_tokens: int
    temperature: float
    stop: frozenset[int]
    keep_kv_cache: bool = False  # set when a later prompt is likely to extend this reply
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_logprobs: int = 0  # how many of the likeliest tokens to record at each position
    grammar: str | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    @property
    def distribution(self) -> tuple[float, float, int]:
        """The settings that turn logits into the distribution that is sampled from."""
        return self.temperature, self.top_p, self.top_k


@dataclass(frozen=True)
class Datum:
    """One training sequence.

    `weights[i]` is the loss weight of predicting `tokens[i]`, so `weights[0]` is 0. Losses are
    summed, so the weights include any division by the number of tokens or sequences.

    A target is a token whose weight is not 0. The log-prob fields hold one value for each target.
    `advantage` is one number, or one for each target. Within `grammars`, log-probs and entropy are
    taken over the tokens that the grammar allows, as the sampler's were.
    """

    tokens: Sequence[int]
    weights: Sequence[float]
    advantage: float | Sequence[float] = 0.0
    sampler_logprobs: Sequence[float] | None = None
    old_logprobs: Sequence[float] | None = None
    reference_logprobs: Sequence[float] | None = None
    teacher_logprobs: Sequence[float] | None = None
    grammars: Sequence[GrammarSpan] = ()

    @classmethod
    def of(cls, turn: Turn, advantage: float = 0.0, weight: float = 1.0) -> "Datum":
        """A sampled reply after its prompt, with `weight` on each of the reply's tokens."""
        weights = [0.0] * len(turn.prompt) + [weight] * len(turn.tokens)
        tokens, logprobs = [*turn.prompt, *turn.tokens], turn.logprobs or None
        return cls(tokens, weights, advantage, logprobs, grammars=turn.grammar_spans)

    @property
    def label_tokens(self) -> Sequence[int]:
        """The token that is predicted at each position. Tinker's requests can give other ones."""
        return self.tokens

    @property
    def targets(self) -> list[int]:
        """The positions of the tokens that are trained on."""
        return [i for i, weight in enumerate(self.weights) if weight]


@dataclass(frozen=True)
class ForwardBackwardOutput:
    """The summed loss, and each datum's log-probs, one for each target.

    The pass computed `computed_tokens`. Without prefix sharing it would have taken `flat_tokens`.
    """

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
