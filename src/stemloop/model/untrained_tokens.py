"""Tokens of a chat template that a base model was never trained on.

Their rows in the output layer are nearly equal. LoRA leaves that layer frozen, so it can't make one
of them much likelier than the others.
"""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from safetensors import safe_open

from stemloop.errors import InputError
from stemloop.model.loading import model_config, reading, shell
from stemloop.model.resolve import ModelSource

if TYPE_CHECKING:
    from torch import Tensor

    from stemloop.chat.template import ChatFormat

log = logging.getLogger("stemloop")

# A row's distance to its nearest neighbour, over its median distance to all rows. For <|im_end|>
# it is 0.016 in SmolLM2-135M, and 0.15 in SmolLM2-135M-Instruct.
TOO_CLOSE = 0.05
CHUNK = 4096  # rows in fp32 at a time


def adapt_template(source: ModelSource, chat: "ChatFormat", taught: Iterable[int]) -> bool:
    """Make sure that LoRA can learn the template's tokens among `taught`, or refuse.

    An untrained end-of-turn token gives way to a stop token that the model knows. Returns whether
    the template has changed.
    """
    template, added = chat.tokenizer.chat_template, chat.tokenizer.added_tokens_decoder
    own = {t for t in taught if t in chat.stop or (t in added and added[t].content in template)}
    untrained = _untrained(source.root, own | chat.stop)
    for token in sorted(own & untrained):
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
    return bool(own & untrained)


def _untrained(source: ModelSource, tokens: Iterable[int]) -> set[int]:
    import torch

    head = _output_weight(source)
    if head is None or not (ids := [token for token in tokens if token < len(head)]):
        return set()
    rows = head[ids].float()
    distances = torch.cat([torch.cdist(rows, part.float()) for part in head.split(CHUNK)], dim=1)
    nearest = distances.kthvalue(2).values  # the first is the row itself
    close = nearest < TOO_CLOSE * distances.median(dim=1).values
    return {token for token, is_close in zip(ids, close.tolist(), strict=True) if is_close}


def _output_weight(source: ModelSource) -> "Tensor | None":
    """Read from the files, so that the model need not be loaded in this process."""
    model = shell(model_config(source))
    weight = model.get_output_embeddings().weight
    names = [n for n, p in model.named_parameters(remove_duplicate=False) if p is weight]
    # Files have their own prefixes, and keep a tied weight under one of its names.
    endings = {tuple(name.split(".")[-2:]) for name in names}
    with reading(source.name):
        for file in sorted(source.with_weights().glob("model*.safetensors")):
            with safe_open(file, "pt") as saved:
                for key in saved.keys():  # noqa: SIM118 (it is no mapping)
                    if tuple(key.split(".")[-2:]) in endings:
                        found: Tensor = saved.get_tensor(key)
                        if found.shape == weight.shape:
                            return found
    return None
