"""Detecting special tokens of a chat template that a base model was never trained on.

Their rows in the LM head are nearly equal. LoRA leaves the LM head frozen, so it can't make one of
these tokens much likelier than the others.
"""

import logging
from collections.abc import Iterable

import torch
from safetensors import safe_open

from stemloop.chat.template import ChatFormat
from stemloop.errors import InputError
from stemloop.model.pretrained import build_meta_model, load_hf_config, translate_load_errors
from stemloop.model.resolve import ModelSource

log = logging.getLogger("stemloop")

# The threshold for a row's distance to its nearest neighbour, divided by its median distance to all
# rows. For <|im_end|> that is 0.016 in SmolLM2-135M, and 0.15 in SmolLM2-135M-Instruct.
UNTRAINED_DISTANCE = 0.05
CHUNK = 4096  # rows in fp32 at a time


def adapt_template(source: ModelSource, chat: ChatFormat, targets: Iterable[int]) -> bool:
    """Make sure that LoRA can learn the template's special tokens among `targets`, or refuse.

    An untrained end-of-turn token is replaced by a stop token that the model knows. Returns whether
    the template has changed.
    """
    template, added = chat.tokenizer.chat_template, chat.tokenizer.added_tokens_decoder
    in_template = {token for token in added if added[token].content in template}
    special = set(targets) & (in_template | chat.stop)
    untrained = _find_untrained(source.root, special | chat.stop)
    for token in sorted(special & untrained):
        name, others = chat.decode([token]), sorted(chat.stop - untrained)
        if not (token in chat.stop and others and chat.replace_stop(token, others[0])):
            raise InputError(
                f"{source.root.name} was never trained on {name}, which its chat template writes, "
                "and LoRA can't learn a new token. Train the full weights with --set lora.rank=0, "
                "or start from the instruction-tuned model"
            )
        log.warning(
            "LoRA can not learn the stop token %s, which %s was never trained on. Replies end "
            "with %s instead, here and in the saved chat template",
            *(name, source.root.name, chat.decode(others[:1])),
        )
    return bool(special & untrained)


def _find_untrained(source: ModelSource, tokens: Iterable[int]) -> set[int]:
    head = _read_lm_head(source)
    if head is None or not (ids := [token for token in tokens if token < len(head)]):
        return set()
    rows = head[ids].float()
    distances = torch.cat([torch.cdist(rows, part.float()) for part in head.split(CHUNK)], dim=1)
    nearest = distances.kthvalue(2).values  # the first is the row itself
    close = nearest < UNTRAINED_DISTANCE * distances.median(dim=1).values
    return {token for token, is_close in zip(ids, close.tolist(), strict=True) if is_close}


def _read_lm_head(source: ModelSource) -> torch.Tensor | None:
    """[vocabulary, hidden], read from the files so that this process need not load the model."""
    model = build_meta_model(load_hf_config(source))
    weight = model.get_output_embeddings().weight
    names = [n for n, p in model.named_parameters(remove_duplicate=False) if p is weight]
    # Files have their own prefixes, and keep a tied weight under one of its names.
    endings = {tuple(name.split(".")[-2:]) for name in names}
    with translate_load_errors(source.name):
        for key, (file, shape) in source.stored_tensors().items():
            if tuple(key.split(".")[-2:]) in endings and shape == list(weight.shape):
                with safe_open(file, "pt") as saved:
                    found: torch.Tensor = saved.get_tensor(key)
                return found if found.itemsize > 1 else None  # quantised rows lack their scales
    return None
