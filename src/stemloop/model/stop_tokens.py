"""The tokens that end a model's reply, and recording them in a saved model."""

from pathlib import Path
from typing import Any

from stemloop.chat.template import stop_tokens
from stemloop.utils.files import read_json, write_json


def listed_stops(folder: Path) -> list[int]:
    """The tokens at which transformers stops the model in `folder`."""
    config = read_json(folder / "config.json")
    ends = (config.get("text_config") or {}).get("eos_token_id", config.get("eos_token_id"))
    if (file := folder / "generation_config.json").exists():
        own = read_json(file).get("eos_token_id")
        ends = ends if own is None else own
    return [ends] if isinstance(ends, int) else ends or []


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save it beside the weights, and make a full model stop where its chat template ends a turn.

    A base model lists only the end of a document, so other libraries would write on and on.
    """
    tokenizer.save_pretrained(folder)
    if (file := folder / "generation_config.json").exists():  # an adapter has none
        stops = stop_tokens(tokenizer, listed_stops(folder))
        write_json(file, read_json(file) | {"eos_token_id": stops})
