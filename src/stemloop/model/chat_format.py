"""Loading a model's tokenizer and chat template, without its weights."""

from stemloop.chat.template import ChatFormat
from stemloop.model.config import ModelConfig
from stemloop.model.resolve import ModelSource
from stemloop.model.stop_tokens import read_eos_tokens


def load_chat_format(
    source: ModelSource, config: ModelConfig, uses_tools: bool
) -> tuple[ChatFormat, int]:
    """The model's chat format, and its context length in tokens."""
    from stemloop.model.pretrained import load_hf_config, load_tokenizer

    settings, tokenizer = load_hf_config(source).get_text_config(), load_tokenizer(source)
    stop = read_eos_tokens(source.root.folder)
    built_in = source.keeps_built_in_tools
    chat = ChatFormat(
        tokenizer, stop, config.template_args, uses_tools, settings.vocab_size, built_in
    )
    return chat, getattr(settings, "max_position_embeddings", None) or 2**31
