"""LFM2's gated short convolution."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from stemloop.model.tree_attention import AttentionBackend


class ShortConv(nn.Module):
    layer_idx: int
    conv: nn.Conv1d
    in_proj: nn.Module
    out_proj: nn.Module

    def forward(
        self, hidden_states: Tensor, *, attention_backend: "AttentionBackend", **_: Any
    ) -> Any:
        in_gate, out_gate, x = self.in_proj(hidden_states[0]).chunk(3, -1)
        mixed = attention_backend.segments.convolve(self.layer_idx, self.conv, in_gate * x)
        return self.out_proj(out_gate * mixed)[None]
