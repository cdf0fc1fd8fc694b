"""Loading a model's tokenizer and chat template, without its weights."""

from typing import TYPE_CHECKING

from stemloop.errors import InputError
from stemloop.model.config import ModelOptions
from stemloop.model.resolve import ModelSource
from stemloop.model.stop_tokens import listed_stops

if TYPE_CHECKING:
    from stemloop.chat.template import ChatFormat


def load_chat_format(
    source: ModelSource, config: ModelOptions, uses_tools: bool
) -> tuple["ChatFormat", int]:
    """The model's template, and how many tokens its context holds. Needs no weights."""
    from transformers import AutoTokenizer

    from stemloop.chat.template import ChatFormat
    from stemloop.model.loading import model_config, reading

    settings = model_config(source).get_text_config()
    with reading(source.name):
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source.name} has no tokenizer; save one into the model's folder")
    stop = listed_stops(source.root.folder)
    chat = ChatFormat(tokenizer, stop, config.template_args, uses_tools, settings.vocab_size)
    return chat, getattr(settings, "max_position_embeddings", None) or 2**31
