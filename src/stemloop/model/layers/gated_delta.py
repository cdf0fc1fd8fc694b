"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

if TYPE_CHECKING:
    from stemloop.model.tree_attention import AttentionBackend

L2_EPS = 1e-6  # q and k are scaled to length 1, with this added to their squared length


class GatedDeltaNet(nn.Module):
    def forward(
        self: Any, hidden_states: Tensor, *, attention_backend: "AttentionBackend", **_: Any
    ) -> Any:
        segments, tokens = attention_backend.segments, hidden_states.shape[1]
        qkv, gate, b, a = (x.reshape(tokens, -1) for x in _project(self, hidden_states))
        qkv = F.silu(segments.convolve(self.layer_idx, self.conv1d, qkv))
        q, k, v = qkv.split_with_sizes([self.key_dim, self.key_dim, self.value_dim], 1)
        q, k = (x.view(tokens, -1, self.head_k_dim) for x in (q, k))
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        v, beta = v.view(tokens, -1, self.head_v_dim), b.sigmoid()
        shape = self.num_v_heads, self.head_k_dim, self.head_v_dim
        if segments.has_kernel(k, v):
            q, k = (F.rms_norm(x.float(), shape[1:2], eps=L2_EPS / shape[1]) for x in (q, k))
            steps = [q / shape[1], k * shape[1] ** -0.5, v, log_decay.exp(), beta]
            out = segments.scan_on_cpu(self.layer_idx, steps, recalls=True).to(v.dtype)
        else:
            out = segments.scan(self.layer_idx, _delta_rule, [q, k, v, log_decay, beta], shape)
        out = self.norm(out.view(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.out_proj(out.view(1, tokens, -1))


def _project(layer: Any, x: Tensor) -> list[Tensor]:
    """q, k and v side by side, the output's gate, and the inputs of beta and of the decay."""
    if not hasattr(layer, "in_proj_qkvz"):
        return [getattr(layer, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a")]
    # Qwen3-Next interleaves them by head.
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return [torch.cat([part.flatten(2) for part in parts[:3]], -1), *parts[3:]]


def _delta_rule(inputs: list[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
    """transformers' functions, which run flash-linear-attention's kernels where it is installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    q, k, v, g, beta = inputs
    steps = q.shape[1]
    options: dict[str, Any] = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    if steps == 1 and not torch.is_grad_enabled():
        run = qwen.torch_recurrent_gated_delta_rule
    else:
        run = qwen.torch_chunk_gated_delta_rule
        options |= {"chunk_size": min(steps, 64)} if q.is_cpu else {}
    result: tuple[Tensor, Tensor] = run(q, k, v, g=g, beta=beta, initial_state=states, **options)
    return result
