"""A step of SFT."""

import logging
import math
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from stemloop.chat.conversation import Conversation
from stemloop.chat.template import ChatFormat
from stemloop.chat.token_rows import tokenize_conversation
from stemloop.learner.losses import CrossEntropy
from stemloop.protocols import Learner
from stemloop.records import AdamParams, Datum, Json, Task, Turn
from stemloop.train.batches import turns_to_data
from stemloop.train.config import SftConfig
from stemloop.train.task_order import TaskOrder
from stemloop.train.trainer import Outcome, Progress
from stemloop.train.update import finite

log = logging.getLogger("stemloop")

CHUNK = 64  # conversations between progress reports
SHORT = 24  # learned turns up to which the plain way is no slower


@dataclass(frozen=True)
class SftExample:
    """A conversation's token rows with their masks, in 5 bytes a token."""

    rows: list[tuple[Sequence[int], bytes]]

    @classmethod
    def of(cls, task: Task, chat: ChatFormat) -> "SftExample":
        """The same as `turn_by_turn`, and for a long conversation in linear time."""
        if len(trained := task.info["trained"]) > SHORT:
            with suppress(ValueError):  # if the conversation is at fault, the plain way says how
                return cls(tokenize_conversation(chat, task.messages, task.tools, trained))
        return cls.turn_by_turn(task, chat)

    @classmethod
    def turn_by_turn(cls, task: Task, chat: ChatFormat) -> "SftExample":
        """The plain reference: each turn as an episode would have seen and written it."""
        conversation, turns = Conversation(chat, task.tools), []
        for i in task.info["trained"]:
            prompt = conversation.prompt(task.messages[:i])
            turns.append(Turn(prompt, conversation.record_target(task.messages[i]), (), "stop", 0))
        return cls(
            [(array("i", d.tokens), bytes(map(bool, d.weights))) for d in turns_to_data(turns)]
        )

    @property
    def length(self) -> int:
        return max(len(tokens) for tokens, _ in self.rows)

    @property
    def targets(self) -> int:
        return sum(mask.count(1) for _, mask in self.rows)


def to_data(lessons: Sequence[SftExample], targets: int) -> list[Datum]:
    rows = (row for lesson in lessons for row in lesson.rows)
    return [Datum(list(tokens), [bit / targets for bit in mask]) for tokens, mask in rows]


class Sft:
    def __init__(
        self,
        config: SftConfig,
        learner: Learner,
        lessons: Sequence[SftExample],
        held_out: Sequence[SftExample],
    ) -> None:
        self.learner, self.held_out = learner, held_out
        self.order = TaskOrder(lessons, config.seed)
        self.size = min(config.batch_size, len(lessons))

    def resume(self, step: int, state: Json) -> None:
        self.order.position = state["position"]

    def state(self) -> Json:
        return {"position": self.order.position}

    def collect(self, step: int) -> list[SftExample]:
        return self.order.take(self.size)

    def train(self, step: int, batch: list[SftExample], adam: AdamParams) -> Outcome:
        targets = sum(lesson.targets for lesson in batch)
        done = self.learner.forward_backward(to_data(batch, targets), CrossEntropy(), 1.0)
        if not math.isfinite(norm := self.learner.optim_step(adam)):
            log.warning("a gradient was not finite, so its update was skipped")
        figures = {
            "n": len(batch),
            "loss": finite(done.loss),
            "grad_norm": finite(norm),
            "updates": int(math.isfinite(norm)),
            "epoch": self.order.position / len(self.order.tasks),
            "trained_tokens": targets,
            "flat_tokens": done.flat_tokens,
            "computed_tokens": done.computed_tokens,
        }
        return figures, ()

    def evaluate(self, step: int, progress: Progress) -> Outcome | None:
        if not self.held_out:
            return None
        total, targets = 0.0, sum(lesson.targets for lesson in self.held_out)
        for start in range(0, len(self.held_out), CHUNK):
            progress(f"evaluating: {start} of {len(self.held_out)} conversations done")
            data = to_data(self.held_out[start : start + CHUNK], targets)
            total -= sum(map(sum, self.learner.logprobs(data, 1.0).logprobs))
        return {"n": len(self.held_out), "loss": finite(total / targets)}, ()
