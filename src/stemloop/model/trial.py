"""The trial that a model passes when it loads: the tree must give the logits of its plain pass.

It runs on a small copy with random weights, in fp32 on the CPU. That is exact enough to tell, needs
no download, and works for a model that is sharded or quantised. The copy's windows are cut to a few
tokens, so that short sequences show what only long ones would.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from stemloop.errors import first_line
from stemloop.model.families import why_no_prefix_tree
from stemloop.model.layer_ops import softcap
from stemloop.model.layers.longrope import longest_short, marked
from stemloop.model.path_cache import PathCache, PrefixStates
from stemloop.model.policy import Layout
from stemloop.model.prefix_tree import split_tree
from stemloop.model.pretrained import model_class
from stemloop.model.swap import put_on_tree
from stemloop.model.tiles import LayerSpec, plain_attention
from stemloop.model.tree_attention import TreeAttention

VOCABULARY = 256
# The copy's value for each setting whose name matches. Its depth, width and heads stay.
SMALL = {
    r"^vocab_size": VOCABULARY,
    r"intermediate_size|(ff|ffn|ffn_hidden)_(dim|size)$": 16,
    r"window(_size)?$|chunk_size$|index_topk|floor_scale|^original_max_position": 5,
    r"soft_?cap": 1.0,
    r"^pad_token_id": 0,
}
STEM = list(range(10, 18))
# Two that fork below a stem, and one that is shorter than the copy's windows.
LONG, SHORT = [[*STEM, 20, 21, 22], [*STEM, 23, 24, 25]], [[30, 31, 32]]
BUDGET = 10  # so that the stem is a micro-batch of its own
TOLERANCE = 2e-4  # of the error, relative to how much the logits vary between tokens

_results: dict[str, Layout | str] = {}


def try_on_tree(config: Any) -> Layout | str:
    """What the model needs on the tree, or the reason why it can't run there."""
    if reason := why_no_prefix_tree(config.get_text_config().to_dict()):
        return reason
    if (key := json.dumps(config.to_dict() | {"_name_or_path": ""}, default=str)) not in _results:
        try:
            with _quiet(), torch.no_grad():
                _results[key] = _compare(small_copy(config), config)
        except Exception as error:
            _results[key] = f"its layers can't run on the prefix tree ({first_line(error)})"
    return _results[key]


def small_copy(config: Any) -> Any:
    """Weights of one shape are one tensor, so the copy has about the size of one layer."""
    with _quiet(), torch.device("meta"):
        small = type(config).from_dict(_shrink(config.to_dict()))
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        model = model_class(config).from_config(small, **options)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()  # only the buffers, such as RoPE's, have data to fill
    generator, shared = torch.Generator().manual_seed(0), dict[Any, nn.Parameter]()
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            kind = empty.shape, name.endswith("bias")
            if kind not in shared:
                shared[kind] = nn.Parameter(_random(*kind, generator))
            setattr(module, name, shared[kind])
    return model.eval()


def _random(shape: torch.Size, is_bias: bool, generator: torch.Generator) -> Tensor:
    """All experts are equal, so that it does not matter if rounding sends a token to another."""
    if is_bias or len(shape) < 2:  # larger biases would drown the tokens out of a deep model
        return torch.full(shape, 0.02 if is_bias else 1.0)
    matrix = torch.empty(shape[-2:]).uniform_(-1, 1, generator=generator)
    return matrix.mul_((3 / max(shape[-2:][-1], 1)) ** 0.5).expand(shape).contiguous()


def _shrink(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _shrink(v, str(k)) for k, v in value.items() if k != "quantization_config"}
    if isinstance(value, list):
        return [_shrink(item, name) for item in value]
    if type(value) in (int, float):
        limits = [small for pattern, small in SMALL.items() if re.search(pattern, name)]
        return min([value, *limits])
    return value


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would warn about the copy's settings as if they were the user's."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


class _PlainTreeAttention(TreeAttention):
    def _kernel(self, layer: LayerSpec, q: Tensor, kv: Tensor) -> Tensor:
        return plain_attention(layer, q, kv, self._tiles)  # which needs no compiling


def _compare(model: Any, config: Any) -> Layout | str:
    plain = (model(input_ids=torch.tensor(rows), use_cache=False).logits for rows in (LONG, SHORT))
    expected = torch.cat([logits.flatten(0, 1) for logits in plain])
    put_on_tree(model)
    hidden, cache, states = _run_tree(model)
    if not cache.kv:
        return "it has no attention layers that transformers lets Stemloop replace"
    found = hidden @ model.get_output_embeddings().weight.T
    kv = {layer: (own.shape[2], own.shape[3]) for layer, own in cache.kv.items()}
    sizes = {key: own.numel() for key, own in states.outputs.items()}

    def agrees(logits: Tensor) -> bool:
        return bool((logits - expected).norm() < TOLERANCE * (expected - expected.mean(0)).norm())

    # A model may scale its logits, as Granite does, or cap them, as Gemma does.
    scale = float((found.double() * expected).sum() / found.double().square().sum())
    if agrees(found * scale):
        return Layout(kv, sizes, logit_scale=1.0 if agrees(found) else float(f"{scale:.7g}"))
    cap, small_cap = (
        getattr(each.get_text_config(), "final_logit_softcapping", None)
        for each in (config, model.config)
    )
    if agrees(softcap(found, small_cap)):
        return Layout(kv, sizes, logit_cap=cap)
    return "its logits on the prefix tree differ from those of its plain pass"


def _run_tree(model: Any) -> tuple[Tensor, PathCache, PrefixStates]:
    """The hidden states of all sequences, one after another, and what a shared prefix leaves."""
    decoder = model.get_decoder()
    rows = [marked(row, len(row) > longest_short(decoder.config)) for row in LONG + SHORT]
    cache, parts = PathCache(sum(map(len, rows))), [list[Tensor]() for _ in rows]
    prefixes: dict[int, PrefixStates] = {}  # by their length
    for batch in split_tree(rows, BUDGET):
        states = PrefixStates(prefixes.get(batch.prefix_length))
        hidden, _ = _PlainTreeAttention(batch, cache, torch.device("cpu"), states).run(decoder)
        if batch.is_shared_prefix:
            prefixes[batch.prefix_length + len(batch.tokens)] = states
        for index, path in batch.paths.items():
            parts[index].append(hidden[path])
    return torch.cat([part for own in parts for part in own]), cache, prefixes[max(prefixes)]
