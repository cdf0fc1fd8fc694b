"""What autograd saves in a training pass on the prefix tree, traced on the meta device."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from stemloop.launchers.plan.model_shape import Saved
from stemloop.model.path_cache import PrefixStates
from stemloop.model.segments import Segments, StateKey
from stemloop.model.tiles import LayerSpec
from stemloop.model.tree_attention import run_decoder

log = logging.getLogger("stemloop")

META = torch.device("meta")
TOKENS = 256  # a whole number of any recurrent layer's chunks


def trace_saved(model: Any, itemsize: int) -> Saved | None:
    """`model` is in bf16, the only dtype in which experts run on the meta device.

    Its tensors in that dtype are counted at `itemsize`. None if a layer needs real data.
    """
    AttentionInterface.register(name := "stemloop_trace", _attention)
    try:
        model.get_decoder().set_attn_implementation(name)
        short, long = (_saved_bytes(model, tokens, itemsize) for tokens in (TOKENS, 2 * TOKENS))
    except Exception:
        log.debug("the model can't run on the meta device", exc_info=True)
        return None
    return Saved(per_token=(long - short) / TOKENS, per_pass=2 * short - long)


class _NoPrefix(PrefixStates):
    def pool(self, key: StateKey, empty: Tensor) -> Tensor:
        return super().pool(key, empty.to(META))


class _Chain:
    """The `AttentionBackend` of one sequence."""

    gpu_kernels = False

    def __init__(self, tokens: int) -> None:
        # Its indices are on the CPU, since it needs a device that has autocast.
        self.segments = Segments(range(-1, tokens - 1), {}, _NoPrefix(), torch.device("cpu"))

    def attend(self, layer: LayerSpec, q: Tensor, kv: Tensor) -> Tensor:
        """Like the real kernels, these operators save the queries and the result."""
        return (q.square() + kv.sum()).exp()


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, attention_backend: _Chain, **__: Any
) -> tuple[Tensor, None]:
    """In place of the tree's own, which needs autocast. q, k and v are [1, heads, tokens, dim]."""
    q = q[0].transpose(0, 1).contiguous()
    out = attention_backend.attend(LayerSpec(0, 1.0, None, None), q, torch.cat([k, v], -1))
    return out[None, ..., : v.shape[-1]], None


def _saved_bytes(model: Any, tokens: int, itemsize: int) -> int:
    storages: dict[torch.UntypedStorage, int] = {}

    def note(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        scale = itemsize // 2 if tensor.dtype == torch.bfloat16 else 1
        storages[storage] = storage.nbytes() * scale

    ids = torch.zeros(tokens, dtype=torch.long, device=META)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: ids):
        run_decoder(model.get_decoder(), ids, ids, _Chain(tokens))
    weights = {parameter.untyped_storage() for parameter in model.parameters()}
    return sum(size for storage, size in storages.items() if storage not in weights)
