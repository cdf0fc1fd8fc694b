"""The tokens that end a model's reply, and recording them in a saved model."""

from pathlib import Path
from typing import Any

from stemloop.chat.template import stop_tokens
from stemloop.utils.files import read_json, write_json


def read_eos_tokens(folder: Path) -> list[int]:
    """The tokens at which transformers stops the model in `folder`."""
    config = read_json(folder / "config.json")
    eos = (config.get("text_config") or {}).get("eos_token_id", config.get("eos_token_id"))
    if (file := folder / "generation_config.json").exists():
        override = read_json(file).get("eos_token_id")
        eos = eos if override is None else override
    return [eos] if isinstance(eos, int) else eos or []


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save the tokenizer, and add the chat template's end-of-turn token to the model's EOS tokens.

    A base model lists only end-of-text, so other libraries would generate past the end of a turn.
    """
    tokenizer.save_pretrained(folder)
    if (file := folder / "generation_config.json").exists():  # an adapter has none
        stops = stop_tokens(tokenizer, read_eos_tokens(folder))
        write_json(file, read_json(file) | {"eos_token_id": stops})
