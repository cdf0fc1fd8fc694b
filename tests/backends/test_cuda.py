"""The GPU path, held to the plain pass on the CPU: `make gpu`.

Setting STEMLOOP_TEST_DEVICE=cpu or mps runs the tests that are not about CUDA itself there.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import branching_data, datum_of, policy_of
from tiny_models import KINDS, SHARING

import stemloop as sl
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.model.lm_head import ChunkedLMHead
from stemloop.model.tiles import LayerSpec, plain_attention
from stemloop.records import AdamParams, Datum, Request, SamplingParams
from stemloop.sampler.batch import Chunk, TileSize, plan_batch
from stemloop.sampler.sampler import TreeSampler, local_sampler

DEVICE = os.environ.get("STEMLOOP_TEST_DEVICE", "cuda")
LOSS = PolicyLoss(AlgoConfig())
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
pytestmark = [pytest.mark.cuda, *([needs_cuda] if DEVICE == "cuda" else [])]


def gradient(policy):
    grads = [p.grad for p in policy.trained_parameters().values() if p.grad is not None]
    return torch.cat([grad.flatten().cpu() for grad in grads])


def with_kernels(model, rank=4, **backend):
    policy = policy_of(model, rank, device=DEVICE, **backend)
    assert policy.gpu_kernels == (DEVICE == "cuda")
    return policy


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    """A kernel that fails its check at start must not let a test pass on the slow path."""
    yield
    assert not [r.message for r in caplog.get_records("call") if "without GPU" in r.message]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", KINDS)
def test_fp32_logprobs_and_gradients_equal_the_cpus(tiny, family, rank, checkpointing):
    data = branching_data(stem=1100)[5:]  # deeper than one tile
    options = {"dtype": "float32", "token_budget": 16, "gradient_checkpointing": checkpointing}
    ours = policy_of(tiny(family), rank, device=DEVICE, gpu_kernels=False, **options)
    plain = policy_of(tiny(family), rank, prefix_tree=False)
    found, expected = (LocalLearner(p).forward_backward(data, LOSS, 1.0) for p in (ours, plain))
    for a, b in zip(found.logprobs, expected.logprobs, strict=True):
        assert a == pytest.approx(b, abs=1e-4)
    assert (gradient(ours) - gradient(plain)).norm() < 1e-3 * gradient(plain).norm()
    assert found.computed_tokens < found.flat_tokens / 4


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("family", SHARING)
def test_sampler_and_learner_agree(tiny, family, dtype, gap):
    policy = policy_of(tiny(family), device=DEVICE, dtype=dtype, gpu_kernels=False)
    requests = [Request([*range(10, 30), i], range(8 * i, 8 * i + 8)) for i in range(4)]
    groups = TreeSampler(policy).sample(requests, SamplingParams(16, 1.0, frozenset()))
    turns = [turn for group in groups for turn in group]
    trained = LocalLearner(policy).logprobs([datum_of(turn) for turn in turns], 1.0).logprobs
    assert (torch.tensor([t.logprobs for t in turns]) - torch.tensor(trained)).abs().mean() < gap


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-3), ("bfloat16", 0.05)])
def test_sampler_and_learner_use_the_same_masks(tiny, dtype, gap):
    policy = with_kernels(tiny(), dtype=dtype)
    grammar = 'start: "<answer>" /[a-z]{3,9}/ "</answer>"'
    params = SamplingParams(40, 1.0, frozenset({1}), grammar=grammar, frequency_penalty=1e-6)
    (turns,) = local_sampler(policy).sample([Request(range(10, 30), range(8))], params)
    assert all(policy.tokenizer.decode(t.tokens[:-1]).endswith("</answer>") for t in turns)
    found = LocalLearner(policy).forward_backward(list(map(Datum.of, turns)), LOSS, 1.0).logprobs
    gaps = np.concatenate(found) - np.concatenate([turn.logprobs for turn in turns])
    assert np.abs(gaps).mean() < gap and gradient(policy).isfinite().all()


@pytest.mark.parametrize(("rank", "checkpointing"), [(4, True), (0, False)], ids=["lora", "full"])
@pytest.mark.parametrize(
    ("family", "dtype", "gap"),
    [("qwen3", "float32", 1e-3), ("gemma2", "float32", 1e-3), ("qwen3", "bfloat16", 0.15)],
)
def test_flex_attention_equals_the_cpus_plain_pass(tiny, family, dtype, gap, rank, checkpointing):
    """gemma2 has a window and a cap. Each variant of the kernel takes a while to compile."""
    data = [datum for seed in range(2) for datum in branching_data(seed, stem=300)]
    options = {"dtype": dtype, "token_budget": 64, "gradient_checkpointing": checkpointing}
    ours = with_kernels(tiny(family), rank, **options)
    plain = policy_of(tiny(family), rank, prefix_tree=False)
    found, expected = (LocalLearner(p).forward_backward(data, LOSS, 1.0) for p in (ours, plain))
    for a, b in zip(found.logprobs, expected.logprobs, strict=True):
        assert a == pytest.approx(b, abs=gap)
    assert (gradient(ours) - gradient(plain)).norm() < gap * gradient(plain).norm()


@needs_cuda
def test_flex_attention_runs_and_is_not_compiled_again_for_other_packs(tiny):
    learner = LocalLearner(with_kernels(tiny("qwen3"), token_budget=64))
    learner.forward_backward(branching_data(stem=300), LOSS, 1.0)
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        for stem in (1, 128, 700):
            learner.forward_backward(branching_data(stem, stem), LOSS, 1.0)
    names = {event.key for event in profile.key_averages()}
    assert "CompiledFunctionBackward" in names
    assert not {"aten::einsum", "aten::silu"} & names


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_graphs_sample_what_eager_decoding_does_across_new_weights(tiny, family, rank):
    policy = with_kernels(tiny(family), rank, dtype="float32", token_budget=8)
    eager = replace(policy, gpu_kernels=False)
    samplers, learner = [local_sampler(policy), local_sampler(eager)], LocalLearner(eager)
    requests = [Request([*range(10, 90), *[i] * 5], range(8 * i, 8 * i + 8)) for i in range(4)]
    params = SamplingParams(70, 0.5, frozenset(range(0, 264, 40)))  # through several shapes
    for _ in range(2):
        ours, theirs = ([t for g in s.sample(requests, params) for t in g] for s in samplers)
        # A draw on the edge between two tokens may fall either way.
        same = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.tokens == b.tokens]
        assert len(same) >= len(ours) - 1
        assert all(a.logprobs == pytest.approx(b.logprobs, abs=1e-3) for a, b in same)
        learner.forward_backward(branching_data(), LOSS, 1.0)
        learner.optim_step(AdamParams(0.01))
        for sampler in samplers:
            sampler.load(learner.snapshot())


@needs_cuda
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(
    ("dim", "window", "cap"), [(128, None, None), (256, 90, 2.0), (8, 5, None)]
)
def test_the_triton_kernel_equals_the_reference(dim, window, cap, dtype, gap):
    from stemloop.sampler.cuda_attention import cuda_attention

    paths = [np.r_[0:700, 1000 * i : 1000 * i + 50 * i].astype(np.int32) for i in range(1, 20)]
    chunks = [Chunk([0] * (1 + i % 3 * 20), path) for i, path in enumerate(paths)]
    batch, layer = plan_batch(chunks, TileSize(16, 512)).to(DEVICE), LayerSpec(0, 0.1, window, cap)
    shapes = (len(batch.tokens), 8, dim), (20_000, 2, 2, dim)
    q, kv = (torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes)
    found, expected = (f(layer, q, kv, batch.tiles) for f in (cuda_attention, plain_attention))
    torch.testing.assert_close(found, expected, atol=gap, rtol=0)


@needs_cuda
def test_a_recorded_step_runs_no_python(tiny):
    sampler, calls = local_sampler(with_kernels(tiny())), []
    job = [Request([5, 6], range(4))], SamplingParams(20, 1.0, frozenset())
    sampler.sample(*job)
    sampler.policy.decoder.register_forward_hook(lambda *_: calls.append(1))
    sampler.sample(*job)
    assert not calls


@pytest.mark.parametrize(("trained", "entropy"), [(False, False), (True, True)])
def test_the_bfloat16_head_equals_the_fp32_one(trained, entropy):
    torch.manual_seed(0)
    hidden = torch.randn(600, 64, device=DEVICE).bfloat16().requires_grad_()
    weight = torch.randn(151_936, 64, device=DEVICE).bfloat16().requires_grad_(trained)
    nodes, inputs = torch.arange(600, device=DEVICE), [hidden, weight][: 1 + trained]
    heads = [ChunkedLMHead(own, None, 0.7, entropy) for own in (weight, weight.float())]
    found, expected = (head.score(hidden, nodes, nodes) for head in heads)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    grads = [torch.autograd.grad(scores.sum(), inputs) for scores in (found, expected)]
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def low_ids(task, trace):
    return sum(2 <= token < 100 for token in trace.turns[0].tokens) / 6


def assert_learns_and_resumes(job, model, rank, **backend):
    job |= {"model": model, "env": low_ids, "group_size": 32, "lora.rank": rank, "algo.kl": 0.001}
    backend = {"device": DEVICE, "dtype": "bfloat16", **backend}
    job |= {f"backend.{name}": value for name, value in backend.items()}
    sl.grpo(**job | {"steps": 10})
    rewards = [r["reward"] for r in sl.grpo(**job | {"steps": 20}).metrics if r["phase"] == "train"]
    assert len(rewards) == 20 and rewards[-1] > rewards[0] + 0.15


@pytest.mark.parametrize("rank", [16, 0], ids=["lora", "full"])
@pytest.mark.parametrize(
    ("family", "kernels"), [("qwen3", False), ("qwen3", True), ("gpt2", False)]
)
def test_a_run_learns_in_bfloat16_and_resumes(job, tiny, family, kernels, rank):
    assert_learns_and_resumes(job, tiny(family), rank, gpu_kernels=kernels)


@pytest.mark.parametrize(("rank", "kernels"), [(16, True), (0, False)], ids=["lora", "full"])
def test_a_run_learns_on_two_ranks(job, tiny, rank, kernels):
    if DEVICE != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert_learns_and_resumes(job, tiny("qwen3"), rank, workers=2, gpu_kernels=kernels)


@pytest.mark.parametrize("rank", [16, 0], ids=["lora", "full"])
def test_a_run_learns_with_its_weights_in_host_memory(job, tiny, rank):
    assert_learns_and_resumes(job, tiny("qwen3"), rank, cpu_offload=True)


@pytest.mark.parametrize("kernels", [False, True])
def test_a_run_learns_on_4_bit_weights(job, tiny, kernels):
    assert_learns_and_resumes(job, tiny("qwen3"), 16, quantize="4bit", gpu_kernels=kernels)


def peak(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@needs_cuda
def test_cuda_is_chosen_and_memory_follows_the_token_budget(tiny):
    policy = policy_of(tiny(), device="auto", token_budget=512)
    assert policy.device.type == "cuda"

    def train(count):
        data = [Datum([7] * 64 + [i + 2] * 64, [0] * 64 + [1] * 64, 1.0) for i in range(count)]
        return peak(lambda: LocalLearner(policy).forward_backward(data, LOSS, 1.0))

    train(20)  # the libraries' workspaces
    assert train(200) < 1.25 * train(20)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_of_8192_tokens_need_under_1_gb(dtype):
    hidden = torch.randn(8192, 64, device="cuda", requires_grad=True)
    head = ChunkedLMHead(torch.randn(151_936, 64, device="cuda", dtype=dtype), None, 1.0, False)
    nodes = torch.arange(8192, device="cuda")
    assert peak(lambda: head.score(hidden, nodes, nodes).sum().backward()) < 1e9
