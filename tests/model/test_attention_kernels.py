"""Each kernel for a table of tiles, and the sampler's plan, against dense attention."""

import itertools
import os
import random
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support import missing, operators

from stemloop.model.cpu_kernels.attention import cpu_attention
from stemloop.model.tiles import MAX_PARTS, LayerSpec, Tiles, plain_attention
from stemloop.sampler.batch import Chunk, TileSize, plan_batch

LAYERS = [LayerSpec(0, 0.3, None, None), LayerSpec(0, 0.3, 37, None), LayerSpec(0, 0.3, 90, 2.0)]


def forest(seed, count, longest):
    """Chunks on paths that fork at many depths, and that may contain one another."""
    rng, paths = random.Random(seed), [[]]
    free = rng.sample(range(4000), 4000)
    for _ in range(count):
        above = rng.choice(paths[-2:])
        above = above[: rng.choice([len(above), rng.randint(0, len(above))])]
        paths.append(above + [free.pop() for _ in range(rng.choice([1, 3, 40, longest]))])
    sizes = [min(rng.choice([1, 1, 2, 7, longest]), len(path)) for path in paths[1:]]
    return [Chunk([0] * n, np.array(p, np.int32)) for n, p in zip(sizes, paths[1:], strict=True)]


def dense_attention(layer, q, kv, chunks):
    chunks = sorted(chunks, key=lambda chunk: chunk.slots.tobytes())
    paths = [c.slots[: len(c.slots) - i] for c in chunks for i in reversed(range(len(c.tokens)))]
    rows = []
    for query, path in zip(q.double(), paths, strict=True):
        own = kv[path[-layer.reach :]].double().repeat_interleave(q.shape[1] // kv.shape[2], 2)
        scores = layer.cap(torch.einsum("hd,khd->hk", query, own[:, 0]) * layer.scale)
        rows.append(torch.einsum("hk,khd->hd", scores.softmax(-1), own[:, 1]))
    return torch.stack(rows).float()


def inputs(batch, group, dim, dtype):
    generator, shapes = torch.Generator().manual_seed(0), [(len(batch.tokens), 2 * group, dim)]
    return [torch.randn(s, generator=generator).to(dtype) for s in [*shapes, (4000, 2, 2, dim)]]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(("seed", "group", "dim"), [(0, 1, 4), (1, 3, 64), (2, 7, 32), (3, 2, 40)])
@pytest.mark.parametrize("kernel", [cpu_attention, plain_attention])
def test_a_planned_batch_equals_dense_attention(kernel, seed, group, dim, dtype, gap, layer):
    batch = plan_batch(chunks := forest(seed, 24, 70), TileSize(20, 50))
    q, kv = inputs(batch, group, dim, dtype)
    assert 1 < batch.table[:, 5].max() < MAX_PARTS
    found = kernel(layer, q, kv, batch.tiles).float()
    torch.testing.assert_close(found, dense_attention(layer, q, kv, chunks), atol=gap, rtol=0)


def test_without_a_kernel_the_operators_do_not_grow_with_the_rows():
    def count(rows):
        paths = [np.arange(100 * i, 100 * i + 70 + i, dtype=np.int32) for i in range(rows)]
        batch = plan_batch([Chunk([0], path) for path in paths], TileSize(64, 512))
        q, kv = inputs(batch, 2, 32, torch.float32)
        return len(operators(lambda: plain_attention(LAYERS[0], q, kv, batch.tiles)))

    assert count(30) == count(3)


def test_more_levels_of_sharing_than_parts():
    paths = [[*range(40 * level), 1000 + level] for level in range(1, 20)]
    chunks = [Chunk([0], np.array(path, np.int32)) for path in paths]
    batch = plan_batch(chunks, TileSize(64, 16))
    q, kv = inputs(batch, 2, 32, torch.float32)
    assert batch.table[:, 5].max() == MAX_PARTS - 1
    expected = dense_attention(LAYERS[0], q, kv, chunks)
    torch.testing.assert_close(cpu_attention(LAYERS[0], q, kv, batch.tiles), expected)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("group", "dim"), [(1, 4), (3, 64), (2, 40)])
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("kernel", [cpu_attention, plain_attention])
def test_gradients_equal_dense_attention(request, kernel, dtype, gap, group, dim, threads, layer):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    torch.set_num_threads(threads)
    chunks = [Chunk([0] * 75, np.random.default_rng(0).permutation(4000)[:130].astype(np.int32))]
    batch = plan_batch(chunks, TileSize(30, 999))
    q, kv = (x.requires_grad_() for x in inputs(batch, group, dim, dtype))
    outputs = kernel(layer, q, kv, batch.tiles), dense_attention(layer, q, kv, chunks)
    grads = [torch.autograd.grad(out, [q, kv], q.detach().flip(0).to(out.dtype)) for out in outputs]
    torch.testing.assert_close(*grads, atol=gap, rtol=gap)


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("half", [0, 1])
def test_a_key_or_value_that_is_not_finite_is_not_hidden(tokens, half):
    batch = plan_batch([Chunk([0] * tokens, np.arange(100, dtype=np.int32))], TileSize(64, 40))
    q, kv = inputs(batch, 2, 32, torch.bfloat16)
    kv[50, half] = torch.nan
    assert cpu_attention(LAYERS[0], q, kv, batch.tiles).isnan().all()


@pytest.fixture
def triton_kernel():
    if not find_spec("triton"):
        missing("Triton is not installed")
    from stemloop.sampler import cuda_attention

    return cuda_attention


def test_the_triton_kernel_equals_dense_attention_in_its_interpreter(triton_kernel):
    """In a process of its own, since Triton reads the variable when it is imported."""
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True)


def compare_in_the_interpreter():
    from stemloop.sampler import cuda_attention as module

    module.compiled = lambda function: function
    for layer, (group, dim) in itertools.product(LAYERS, [(3, 24), (4, 128)]):
        batch = plan_batch(chunks := forest(1, 5, 70), TileSize(64 // group, 100))
        q, kv = inputs(batch, group, dim, torch.float32)
        padded = torch.cat([batch.table, torch.zeros_like(batch.table[:2])])  # as in a CUDA graph
        found = module.cuda_attention(layer, q, kv, Tiles(padded, *batch.tiles[1:]))
        torch.testing.assert_close(found, dense_attention(layer, q, kv, chunks), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "dim", "cap"),
    [("bf16", 128, None), ("bf16", 256, 50.0), ("fp32", 8, None), ("fp32", 256, None)],
)
def test_the_triton_kernel_compiles_for_hopper(triton_kernel, dtype, dim, cap):
    import triton
    from triton.backends.compiler import GPUTarget

    q = torch.empty(1, 32, dim, dtype=torch.bfloat16 if dtype == "bf16" else torch.float32)
    constants = triton_kernel.constants(LayerSpec(0, 1.0, None, cap), q, 8)
    kinds = [f"*{dtype}"] * 2 + ["*i32", "*i32", "*i64", "*fp32", "*fp32", "fp32", "i32"]
    kinds += ["constexpr"] * len(constants)
    signature = dict(zip(triton_kernel.attend_tile.arg_names, kinds, strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(7)}
    source = triton.compiler.ASTSource(triton_kernel.attend_tile, signature, constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": 2})
    limit = 99 if dtype == "bf16" else 227  # KB: what consumer cards have, and what Hopper has
    assert kernel.asm["cubin"] and kernel.metadata.shared <= limit * 1024
    assert ("mma" in kernel.asm["ptx"]) == (dtype == "bf16")


if __name__ == "__main__":
    compare_in_the_interpreter()
