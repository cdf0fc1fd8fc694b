"""Checking and loading the teacher for on-policy distillation."""

from dataclasses import replace

from stemloop.backends.local import LocalBackend
from stemloop.chat.template import ChatFormat
from stemloop.errors import InputError
from stemloop.model.chat_format import load_chat_format
from stemloop.model.config import ModelConfig
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Learner
from stemloop.rollout.model_player import TokenLimits
from stemloop.train.config import GrpoConfig


def check_teacher(
    teacher: ModelSource, config: GrpoConfig, chat: ChatFormat, limits: TokenLimits
) -> TokenLimits:
    """Refuse a teacher with another tokenizer. Returns `limits`, lowered to fit its context."""
    teacher_chat, context = load_chat_format(teacher, ModelConfig(), uses_tools=False)
    theirs, ours = teacher_chat.tokenizer.get_vocab(), chat.tokenizer.get_vocab()
    if unequal := [token for token, number in ours.items() if theirs.get(token) != number]:
        raise InputError(
            f"the teacher {config.teacher} has another tokenizer than {config.model}: "
            f"{len(unequal):,} of {len(ours):,} tokens differ, such as "
            f"{min(unequal, key=ours.get)!r}. "
            "Use a teacher of the same family, or learn from its replies with eval and sft"
        )
    if limits.reply >= context:
        raise InputError(
            f"max_new_tokens is {limits.reply}, but the teacher's context is {context}"
        )
    if context >= limits.episode:
        return limits
    return replace(limits, prompt=min(limits.prompt, context - limits.reply), episode=context)


def load_teacher(teacher: ModelSource, config: GrpoConfig, chat: ChatFormat) -> Learner:
    """The teacher runs in this process, even if the student is on a server."""
    backend = LocalBackend(teacher, config, None)
    backend.load(chat.tokenizer)
    return backend.learner()
