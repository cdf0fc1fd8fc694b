"""`ModelShape`: the sizes of a model that decide its memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.records import Json


class LayerCache(NamedTuple):
    """The keys and values that one attention layer stores for each token."""

    heads: int
    dim: int
    window: int | None  # the last tokens that it attends to, if not all

    @classmethod
    def of(cls, config: Json, shapes: Iterable[tuple[int, tuple[int, int]]]) -> "list[LayerCache]":
        """From the heads and their size, by the number of the layer."""
        kinds, window = config.get("layer_types"), config.get("sliding_window")
        known = enumerate(kinds if isinstance(kinds, list) and type(window) is int else [])
        windows = {layer: window for layer, kind in known if kind == "sliding_attention"}
        return [cls(*shape, windows.get(layer)) for layer, shape in shapes]


class Saved(NamedTuple):
    """The bytes that autograd saves on the prefix tree, besides weights, keys and values."""

    per_token: float
    per_pass: float


@dataclass(frozen=True, kw_only=True)
class ModelShape(ABC):
    """Sizes count numbers, not bytes."""

    layers: int
    hidden: int
    intermediate: int  # the widest MLP's width; with experts, that of a token's experts together
    heads: tuple[int, int]  # for queries, and for keys and values
    vocabulary: int
    context: int
    parameters: int
    layer_params: int  # in the largest layer
    outer_params: int  # outside all layers
    linear_params: int  # the weights of the language model's `nn.Linear`s, without the LM head
    quantisable_params: int  # those, a tower's, and GPT-2's `Conv1D`s
    widths: int  # the inputs and outputs of its matrices, from which the learner plans a pass
    kv: list[LayerCache]
    conv_size: int = 0  # of one sequence's convolution states
    scan_size: int = 0  # of its recurrent states
    stored_in_bfloat16: bool
    stored_in_4bit: bool = False
    why_plain: str | None  # the reason why it can't run on the prefix tree
    is_fusable: bool
    has_graphs: bool = True  # whether the sampler can record it as CUDA graphs

    @property
    def lm_head_params(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def kv_size(self) -> int:
        """One token's keys and values in all layers."""
        return 2 * sum(layer.heads * layer.dim for layer in self.kv)

    def check(self, backend: BackendConfig, lora: LoraConfig | None) -> None:
        """Raise InputError if the model can't be loaded with these settings."""
        if lora and lora.rank:
            self.adapter_params(lora)

    def lora_for_engine(self, lora: LoraConfig, engine: str) -> LoraConfig | None:
        """What is trained if vLLM or SGLang samples."""
        return lora

    @abstractmethod
    def adapter_params(self, lora: LoraConfig) -> int:
        """The parameters of a new adapter. Raises InputError for a target that is not there."""

    @abstractmethod
    def saved(self, lora: LoraConfig, itemsize: int, residual_itemsize: int) -> Saved | None:
        """What a training pass keeps, or None if that is not known."""
