"""One task of attention's backward pass. It computes the weights again from their log-sum-exp."""

from stemloop.model.cpu_kernels.attention_parts import (
    KEY_BLOCK,
    Inputs,
    Task,
    accumulate,
    copy_interleaved,
    copy_operand,
    key_index,
    make_task,
    mask,
    multiply_keys,
    prefetch_key,
    row_index,
    row_position,
    soft_cap,
    transpose_in,
    transpose_out,
)
from stemloop.model.cpu_kernels.launch import Array, kernel
from stemloop.model.cpu_kernels.products import (
    ROWS,
    interleaved,
    multiply_rows,
    operand_dtype,
    per_lane,
    store_interleaved,
)
from stemloop.model.cpu_kernels.simd import (
    LANES,
    exp,
    load,
    load_one,
    max_of,
    round_up,
    scratch,
    splat,
    store,
    store_one,
)


@kernel()
def attend_backward(
    inputs: Inputs,
    tile: Array,
    head: int,
    grad: Array,
    grad_sums: Array,
    out: Array,
    logsumexps: Array,
    grad_q: Array,
    grad_kv: Array,
) -> None:
    """Write the rows of `grad_q`, and add to `grad_kv`. `grad_sums` is that of `logsumexps`."""
    task = make_task(inputs, tile, head)
    padded, width, block = round_up(task.rows, LANES), task.width, KEY_BLOCK * task.width
    size, dtype = padded * width, operand_dtype(inputs.q)
    q, q_t, grad_q_t = scratch(size, dtype), scratch(size, dtype), scratch(size)
    given, given_t, spare = scratch(size, dtype), scratch(size, dtype), scratch(block)
    keys, paired_keys, values = scratch(block, dtype), scratch(block, dtype), scratch(block, dtype)
    scores, slopes = scratch(KEY_BLOCK * LANES), scratch(KEY_BLOCK * LANES)
    weights, grad_scores = scratch(KEY_BLOCK * padded, dtype), scratch(KEY_BLOCK * padded, dtype)
    paired_grads = scratch(KEY_BLOCK * LANES, dtype)
    positions, sums, means = scratch(padded), scratch(padded), scratch(padded)

    transpose_in(inputs, task, inputs.q, q_t)
    transpose_in(inputs, task, grad, given_t)
    for row in range(task.rows):
        index = row_index(inputs, task, row)
        copy_interleaved(task, inputs.q, index * task.dim, q, row)
        copy_interleaved(task, grad, index * task.dim, given, row)
        positions[row], sums[row] = row_position(inputs, task, row), load_one(logsumexps, index)
        mean = _dot(grad, out, index * task.dim, task.dim)  # of the weights' gradients
        means[row] = mean - load_one(grad_sums, index)

    for start in range(0, len(task.slots), KEY_BLOCK):
        count, first = min(KEY_BLOCK, len(task.slots) - start), 0
        for key in range(count):
            prefetch_key(inputs, task, start + key + KEY_BLOCK, 0)
            prefetch_key(inputs, task, start + key + KEY_BLOCK, 1)
            at = key_index(inputs, task, start + key, 0)
            copy_operand(task, inputs.kv, at, keys, key)
            copy_interleaved(task, inputs.kv, at, paired_keys, key)
            copy_operand(task, inputs.kv, key_index(inputs, task, start + key, 1), values, key)
        for row in range(0, task.rows, LANES):
            if row == first and max_of(load(positions, row)) < task.position + start:
                first += LANES
                continue
            multiply_keys(task, keys, count, q_t, row, inputs.scale, scores)
            multiply_keys(task, values, count, given_t, row, 1, slopes)
            if inputs.cap:
                soft_cap(scores, count, inputs.cap)
            for at in range(0, count * LANES, LANES):
                slope = (load(slopes, at) - load(means, row)) * splat(inputs.scale)
                if inputs.cap:
                    tanh = load(scores, at) * splat(1 / inputs.cap)
                    slope = slope * (splat(1) - tanh * tanh)
                store(slopes, at, slope)
            mask(inputs, task, scores, start, count, load(positions, row))
            for key in range(count):
                weight = exp(load(scores, key * LANES) - load(sums, row))
                grad_score = weight * load(slopes, key * LANES)
                store_interleaved(
                    paired_grads, interleaved(paired_grads, key, 0, LANES), grad_score
                )
                store(weights, key * padded + row, weight)
                store(grad_scores, key * padded + row, grad_score)
            accumulate(task, paired_keys, count, paired_grads, grad_q_t, row, splat(1))
        _add_to_keys(inputs, task, start, count, 0, grad_scores, first, q, spare, grad_kv)
        _add_to_keys(inputs, task, start, count, 1, weights, first, given, spare, grad_kv)

    for row in range(task.rows):
        transpose_out(task, grad_q_t, row, grad_q, row_index(inputs, task, row) * task.dim, 1)


@kernel(fastmath={"contract", "reassoc"})
def _dot(a: Array, b: Array, at: int, count: int) -> float:
    total = load_one(a, at) * load_one(b, at)
    for d in range(1, count):
        total += load_one(a, at + d) * load_one(b, at + d)
    return float(total)


@kernel()
def _add_to_keys(
    inputs: Inputs,
    task: Task,
    start: int,
    count: int,
    half: int,
    by_key: Array,
    first: int,
    by_row: Array,
    spare: Array,
    grad_kv: Array,
) -> None:
    """Add by_key @ by_row, over the rows from `first` on, to a block's keys or values."""
    padded, width, rows = round_up(task.rows, LANES), task.width, task.rows - first
    for key in range(0, count, ROWS):
        for d in range(0, width, LANES):
            at, to = key * padded + first, key * width + d
            b_at = first * width + d * per_lane(by_row)
            for sums in multiply_rows(by_key, at, padded, 1, by_row, b_at, width, rows):
                store(spare, to, sums)
                to += width
    for key in range(count):
        at, to = key * width, key_index(inputs, task, start + key, half)
        for d in range(0, task.dim - LANES + 1, LANES):
            store(grad_kv, to + d, load(grad_kv, to + d) + load(spare, at + d))
        for d in range(task.dim - task.dim % LANES, task.dim):
            store_one(grad_kv, to + d, load_one(grad_kv, to + d) + spare[at + d])
