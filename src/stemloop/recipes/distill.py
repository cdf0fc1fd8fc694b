"""The teacher of on-policy distillation."""

from dataclasses import replace
from typing import TYPE_CHECKING

from stemloop.backends.local import LocalBackend
from stemloop.errors import InputError
from stemloop.model.chat_format import load_chat_format
from stemloop.model.config import ModelOptions
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Learner
from stemloop.train.config import GrpoConfig

if TYPE_CHECKING:
    from stemloop.chat.template import ChatFormat
    from stemloop.rollout.model_player import TokenLimits


def check_teacher(
    teacher: ModelSource, config: GrpoConfig, chat: "ChatFormat", lengths: "TokenLimits"
) -> "TokenLimits":
    """Refuse a teacher that can't read the student's tokens, and keep episodes to its context."""
    own, context = load_chat_format(teacher, ModelOptions(), uses_tools=False)
    theirs, ours = own.tokenizer.get_vocab(), chat.tokenizer.get_vocab()
    if odd := [token for token, number in ours.items() if theirs.get(token) != number]:
        raise InputError(
            f"the teacher {config.teacher} has another tokenizer than {config.model}: "
            f"{len(odd):,} of {len(ours):,} tokens differ, such as {min(odd, key=ours.get)!r}. "
            "Use a teacher of the same family, or learn from its replies with eval and sft"
        )
    if lengths.reply >= context:
        raise InputError(
            f"max_new_tokens is {lengths.reply}, but the teacher's context is {context}"
        )
    if context >= lengths.episode:
        return lengths
    return replace(lengths, prompt=min(lengths.prompt, context - lengths.reply), episode=context)


def load_teacher(teacher: ModelSource, config: GrpoConfig, chat: "ChatFormat") -> Learner:
    """It runs here, also when the student is on a server."""
    backend = LocalBackend(teacher, config, None)
    backend.load(chat.tokenizer)
    return backend.learner()
