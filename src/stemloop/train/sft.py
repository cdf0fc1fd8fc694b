"""Supervised fine-tuning: cross-entropy on the assistant's tokens."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from stemloop.chat.conversation import Conversation
from stemloop.chat.template import ChatFormat
from stemloop.chat.token_rows import tokenize_conversation
from stemloop.learner.losses import CrossEntropy
from stemloop.protocols import Learner
from stemloop.records import AdamParams, Datum, Json, Task, Turn
from stemloop.rollout.metrics import finite_or_none
from stemloop.rollout.rollouts import Progress
from stemloop.train.advantages import turns_to_data
from stemloop.train.config import SftConfig
from stemloop.train.trainer import Splits, StepResult, TaskOrder, optim_step

EVAL_BATCH_SIZE = 64  # conversations
FEW_TURNS = 24  # up to this many trained turns, tokenizing turn by turn is no slower


@dataclass(frozen=True)
class SftExample:
    """A tokenized conversation: rows of (token ids, loss mask), in 5 bytes a token.

    There are several rows if the chat template rewrites earlier turns.
    """

    rows: list[tuple[Sequence[int], bytes]]

    @classmethod
    def of(cls, task: Task, chat: ChatFormat) -> Self:
        """The same result as `turn_by_turn`, but in linear time for a long conversation."""
        if len(trained := task.info["trained"]) > FEW_TURNS:
            with suppress(ValueError):  # if the conversation is at fault, `turn_by_turn` says how
                return cls(tokenize_conversation(chat, task.messages, task.tools, trained))
        return cls.turn_by_turn(task, chat)

    @classmethod
    def turn_by_turn(cls, task: Task, chat: ChatFormat) -> Self:
        """The reference: tokenize each turn as an episode would have prompted and sampled it."""
        conversation, turns = Conversation(chat, task.tools), []
        for i in task.info["trained"]:
            prompt = conversation.prompt(task.messages[:i])
            turns.append(Turn(prompt, conversation.record_target(task.messages[i]), (), "stop", 0))
        data = turns_to_data(turns)
        return cls([(array("i", d.tokens), bytes(map(bool, d.weights))) for d in data])

    @property
    def length(self) -> int:
        return max(len(tokens) for tokens, _ in self.rows)

    @property
    def targets(self) -> int:
        """How many tokens are trained on."""
        return sum(mask.count(1) for _, mask in self.rows)


class Sft:
    def __init__(self, config: SftConfig, learner: Learner, examples: Splits[SftExample]) -> None:
        self.learner, self.examples = learner, examples
        self.batch_size = min(config.batch_size, len(examples.train))
        self._order = TaskOrder(examples.train, config.seed)

    def step(self, step: int, adam: AdamParams, defer_interrupts: Callable[[], None]) -> StepResult:
        batch = self._order.take(self.batch_size)
        targets = sum(example.targets for example in batch)
        defer_interrupts()
        output = self.learner.forward_backward(_to_data(batch, targets), CrossEntropy(), 1.0)
        norm = optim_step(self.learner, adam)
        metrics = {
            "n": len(batch),
            "loss": finite_or_none(output.loss),
            "grad_norm": norm,
            "updates": int(norm is not None),
            "epoch": self._order.position / len(self.examples.train),
            "trained_tokens": targets,
            "flat_tokens": output.flat_tokens,
            "computed_tokens": output.computed_tokens,
        }
        return StepResult(metrics)

    def evaluate(self, step: int, progress: Progress) -> StepResult | None:
        if not (examples := self.examples.held_out):
            return None
        total, targets = 0.0, sum(example.targets for example in examples)
        for start in range(0, len(examples), EVAL_BATCH_SIZE):
            progress(f"evaluating: {start} of {len(examples)} conversations done")
            data = _to_data(examples[start : start + EVAL_BATCH_SIZE], targets)
            total -= sum(map(sum, self.learner.logprobs(data, 1.0).logprobs))
        return StepResult({"n": len(examples), "loss": finite_or_none(total / targets)})

    def state(self) -> Json:
        return {"position": self._order.position}

    def resume(self, step: int, state: Json) -> None:
        self._order = TaskOrder(self.examples.train, self._order.seed, state["position"])


def _to_data(examples: Sequence[SftExample], targets: int) -> list[Datum]:
    """Weight each trained token by 1 / `targets`, so that the summed loss is a mean."""
    rows = (row for example in examples for row in example.rows)
    return [Datum(list(tokens), [bit / targets for bit in mask]) for tokens, mask in rows]
