"""Mamba2, the state space layer of Nemotron-H and Granite 4."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

if TYPE_CHECKING:
    from stemloop.model.tree_attention import AttentionBackend

CPU_CHUNK = 64  # steps; the work within a chunk is quadratic


class Mamba2(nn.Module):
    def forward(
        self: Any, hidden_states: Tensor, *, attention_backend: "AttentionBackend", **_: Any
    ) -> Any:
        segments, tokens = attention_backend.segments, hidden_states.shape[1]
        widths = [self.intermediate_size, self.conv_dim, self.num_heads]
        gate, xbc, dt = self.in_proj(hidden_states[0]).split(widths, 1)
        xbc = self.act(segments.convolve(self.layer_idx, self.conv1d, xbc))
        x, b, c = xbc.split([self.intermediate_size, *[self.n_groups * self.ssm_state_size] * 2], 1)
        b, c = (part.view(tokens, self.n_groups, -1) for part in (b, c))
        # Here and not in the scan, so that padding has a time step of zero.
        dt = F.softplus(dt.float() + self.dt_bias).clamp(*self.time_step_limit)
        x, a = x.view(tokens, self.num_heads, -1), -self.A_log.float().exp()
        if segments.has_kernel(b, x):
            out = segments.scan_on_cpu(self.layer_idx, [c, b, x, (dt * a).exp(), dt], recalls=False)
            out = out + x * self.D.float()[:, None]
        else:
            shape = self.num_heads, self.head_dim, self.ssm_state_size
            out = segments.scan(self.layer_idx, partial(_scan, self, a), [x, dt, b, c], shape)
        return self.out_proj(self.norm(out.view(1, tokens, -1), gate[None]).to(hidden_states.dtype))


def _scan(layer: Any, a: Tensor, inputs: list[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
    """transformers' functions, which run mamba-ssm's kernels where it is installed."""
    from transformers.models.mamba2 import modeling_mamba2 as mamba

    x, dt, b, c = inputs
    steps = x.shape[1]
    if steps == 1 and not torch.is_grad_enabled():  # this updates `states`, which is a copy
        x, dt, d = x[:, 0], dt[:, 0, :, None], layer.D[:, None]
        a, dt, d = a[:, None, None].expand(states.shape[1:]), dt.expand_as(x), d.expand_as(x[0])
        out = mamba.mamba2_selective_state_update(states, x, dt, a, b[:, 0], c[:, 0], d)
        return out[:, None], states
    chunk = min(steps, CPU_CHUNK) if x.is_cpu else layer.chunk_size
    out, final = mamba.mamba2_chunk_scan(
        x, dt, a, b, c, chunk, D=layer.D, initial_states=states, return_final_states=True
    )
    return out, final.float()
