"""The gated delta rule and Mamba2's scan over a tree, step by step and in fp32.

    state = decay * state + outer(k, beta * (v - recalled))        out = q @ state

`recalled` is `decay * k @ state` in the delta rule, and zero in Mamba2. A state's columns are
independent, so it is stored as tiles of [key_dim, LANES]. One tile stays in the L1 cache through a
segment, while torch would read and write whole states several times in each step.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from stemloop.model.cpu_kernels.launch import Array, kernel, launch
from stemloop.model.cpu_kernels.simd import LANES, Vector, load, scratch, splat, store, sum_of

MAX_STEPS = 16  # of a segment; the backward pass holds the state after each


class Steps(NamedTuple):
    q: Array  # [tokens, groups, key_dim]
    k: Array
    v: Array  # [tokens, heads, value_dim]
    decay: Array  # [tokens, heads]
    beta: Array


def run_recurrence(
    steps: list[Tensor], table: Tensor, recalls: bool, initial: Tensor, final: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs, and `final` with the saved states written. It may be `initial` itself.

    A row of `table` is a segment: its start, its stop, its parent's row or `~id` in `initial`, and
    its id in `final` or -1. Parents come first.
    """
    steps = [x.float() for x in steps]
    result: tuple[Tensor, Tensor] = _Recurrence.apply(table, recalls, initial, final, *steps)  # type: ignore[no-untyped-call]
    return result


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, recalls: bool, initial: Tensor, final: Tensor, *steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        out = torch.empty(steps[2].shape)
        launch(_forward, table, recalls, initial, final, out, *steps)
        ctx.table, ctx.recalls = table, recalls
        ctx.save_for_backward(initial, *steps)
        return out, final.view_as(final)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_final: Tensor) -> tuple[Tensor | None, ...]:
        initial, *steps = ctx.saved_tensors
        (tokens, groups, dim), heads = steps[0].shape, steps[2].shape[1]
        shapes = [(tokens, heads, dim)] * 2 + [x.shape for x in steps[2:]]
        grad_initial, *grads = (torch.zeros(shape) for shape in [initial.shape, *shapes])
        given = ctx.table, ctx.recalls, initial, grad, grad_final, grad_initial
        launch(_backward, *given, *steps, *grads)
        if groups < heads:
            grads[:2] = (x.view(tokens, groups, -1, dim).sum(2) for x in grads[:2])
        return None, None, grad_initial, None, *grads


@kernel(parallel=True)
def _forward(
    table: Array, recalls: bool, initial: Array, final: Array, out: Array, *given: Array
) -> None:
    q, k, v, decay, beta = given
    for head in prange(v.shape[1]):
        _forward_head(Steps(q, k, v, decay, beta), table, recalls, head, initial, final, out)


@kernel(parallel=True)
def _backward(
    table: Array,
    recalls: bool,
    initial: Array,
    grad: Array,
    grad_final: Array,
    grad_initial: Array,
    *given: Array,
) -> None:
    q, k, v, decay, beta, dq, dk, dv, d_decay, d_beta = given
    for head in prange(v.shape[1]):
        steps, grads = Steps(q, k, v, decay, beta), Steps(dq, dk, dv, d_decay, d_beta)
        _backward_head(steps, grads, table, recalls, head, initial, grad, grad_final, grad_initial)


@kernel()
def _tiles(count: int, steps: Steps) -> Array:
    size = steps.k.shape[2] * LANES
    return scratch(count * size)[: count * size].reshape(count, size)


@kernel(forceinline=True)
def _tile_of(states: Array, state: int, head: int, column: int) -> Array:
    tile: Array = states[state, head].reshape(-1, states.shape[2] * LANES)[column // LANES]
    return tile


@kernel()
def _forward_head(
    steps: Steps, table: Array, recalls: bool, head: int, initial: Array, final: Array, out: Array
) -> None:
    places = np.cumsum(table[:, 3] < 0) - 1  # in `ends`, of the segments that are not saved
    ends = _tiles(places[-1] + 1, steps)
    for column in range(0, steps.v.shape[2], LANES):
        for row, (start, stop, parent, saved) in enumerate(table):
            if parent < 0:
                before = _tile_of(initial, ~parent, head, column)
            elif table[parent, 3] < 0:
                before = ends[places[parent]]
            else:
                before = _tile_of(final, table[parent, 3], head, column)
            after = ends[places[row]] if saved < 0 else _tile_of(final, saved, head, column)
            for token in range(start, stop):
                error = _error(steps, recalls, token, head, column, before)
                store(out[token, head], column, _step(steps, token, head, error, before, after))
                before = after


@kernel(forceinline=True)
def _error(steps: Steps, recalls: bool, token: int, head: int, column: int, state: Array) -> Vector:
    """v - recalled."""
    v = load(steps.v[token, head], column)
    if not recalls:
        return v
    k = steps.k[token, head * steps.k.shape[1] // steps.v.shape[1]]
    return v - _times(k, state) * splat(steps.decay[token, head])


@kernel(forceinline=True)
def _times(x: Array, tile: Array) -> Vector:
    """x @ tile, as two sums so that they overlap."""
    even = odd = splat(0)
    for i in range(0, len(x), 2):
        even = even + splat(x[i]) * load(tile, i * LANES)
        odd = odd + splat(x[i + 1]) * load(tile, (i + 1) * LANES)
    return even + odd


@kernel(forceinline=True)
def _step(
    steps: Steps, token: int, head: int, error: Vector, before: Array, after: Array
) -> Vector:
    """Write the next state, and return the output."""
    group = head * steps.k.shape[1] // steps.v.shape[1]
    q, k, out = steps.q[token, group], steps.k[token, group], splat(0)
    decay, update = splat(steps.decay[token, head]), error * splat(steps.beta[token, head])
    for i in range(len(k)):
        row = load(before, i * LANES) * decay + splat(k[i]) * update
        store(after, i * LANES, row)
        out = out + splat(q[i]) * row
    return out


@kernel()
def _backward_head(
    steps: Steps,
    grads: Steps,
    table: Array,
    recalls: bool,
    head: int,
    initial: Array,
    grad: Array,
    grad_final: Array,
    grad_initial: Array,
) -> None:
    """Find each segment's first state, and then go up the tree, computing its states again."""
    ends, grad_ends = _tiles(len(table), steps), _tiles(len(table), steps)
    states, errors = _tiles(MAX_STEPS + 1, steps), scratch(MAX_STEPS * LANES)
    for column in range(0, steps.v.shape[2], LANES):
        for row, (start, stop, parent, saved) in enumerate(table):
            before = _tile_of(initial, ~parent, head, column) if parent < 0 else ends[parent]
            for token in range(start, stop):
                error = _error(steps, recalls, token, head, column, before)
                _step(steps, token, head, error, before, ends[row])
                before = ends[row]
            grad_ends[row] = 0
            if saved >= 0:
                _add(_tile_of(grad_final, saved, head, column), grad_ends[row])
        for row in range(len(table) - 1, -1, -1):
            start, stop, parent, _ = table[row]
            states[0] = 0
            _add(
                _tile_of(initial, ~parent, head, column) if parent < 0 else ends[parent], states[0]
            )
            for i in range(stop - start):
                error = _error(steps, recalls, start + i, head, column, states[i])
                store(errors, i * LANES, error)
                _step(steps, start + i, head, error, states[i], states[i + 1])
            for i in range(stop - start - 1, -1, -1):
                given, error = load(grad[start + i, head], column), load(errors, i * LANES)
                place, own = (start + i, head, column), grad_ends[row]
                _step_back(
                    steps, grads, recalls, place, given, error, states[i], states[i + 1], own
                )
            above = (
                _tile_of(grad_initial, ~parent, head, column) if parent < 0 else grad_ends[parent]
            )
            _add(grad_ends[row], above)


@kernel()
def _add(source: Array, target: Array) -> None:
    """What has decayed to almost nothing becomes zero, since subnormal numbers are slow."""
    for at in range(0, len(source), LANES):
        store(target, at, load(target, at) + ((load(source, at) + splat(1e-25)) - splat(1e-25)))


@kernel(forceinline=True)
def _step_back(
    steps: Steps,
    grads: Steps,
    recalls: bool,
    place: tuple[int, int, int],
    given: Vector,
    error: Vector,
    before: Array,
    after: Array,
    grad_state: Array,
) -> None:
    """`given` is the output's gradient. `grad_state` goes from that of `after` to `before`."""
    token, head, column = place
    group = head * steps.k.shape[1] // steps.v.shape[1]
    q, k = steps.q[token, group], steps.k[token, group]
    grad_q, grad_k = grads.q[token, head], grads.k[token, head]
    decay, beta = splat(steps.decay[token, head]), splat(steps.beta[token, head])
    grad_update = grad_decay = splat(0)
    for i in range(len(k)):
        row = load(grad_state, i * LANES) + splat(q[i]) * given
        store(grad_state, i * LANES, row)
        grad_update = grad_update + splat(k[i]) * row
        grad_q[i] += sum_of(load(after, i * LANES) * given)
    store(grads.v[token, head], column, grad_update * beta)
    grads.beta[token, head] += sum_of(grad_update * error)
    grad_recalled, update = grad_update * beta * splat(-1.0 if recalls else 0.0), error * beta
    for i in range(len(k)):
        row, old = load(grad_state, i * LANES), load(before, i * LANES)
        grad_k[i] += sum_of(row * update + old * decay * grad_recalled)
        row = row + splat(k[i]) * grad_recalled
        grad_decay = grad_decay + row * old
        store(grad_state, i * LANES, row * decay)
    grads.decay[token, head] += sum_of(grad_decay)
