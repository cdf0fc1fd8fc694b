import math
from collections import Counter

import pytest
import torch
from peft import PeftModel
from support import branching_data, plain_logprobs, policy_of
from tiny_models import PLAIN, SHARING, WIDE, load_whole

from stemloop.learner import memory
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.records import AdamParams, Datum

LOSS = PolicyLoss(AlgoConfig(objective="cispo"))


def gradients(model):
    return {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def by_transformers(policy, base, folder, data, temperature=1.0):
    """Log-probs and gradients from the saved model, with none of our code."""
    policy.save(folder)
    is_adapter = isinstance(policy.model, PeftModel)
    model = load_whole(base if is_adapter else folder)
    if is_adapter:
        model = PeftModel.from_pretrained(model, folder, is_trainable=True)
    model.eval()
    found = []
    for datum in data:
        logprobs = plain_logprobs(model, datum, temperature)
        weights = torch.tensor([weight for weight in datum.weights if weight])
        (-datum.advantage * weights * logprobs).sum().backward()
        found.append(logprobs.tolist())
    return found, gradients(model)


def assert_agree(policy, result, logprobs, grads):
    for ours, theirs in zip(result.logprobs, logprobs, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    ours = gradients(policy.model)
    assert ours.keys() == grads.keys()
    largest = max(grad.abs().max() for grad in grads.values())
    assert largest > 0
    for name, grad in grads.items():
        torch.testing.assert_close(ours[name].cpu(), grad, rtol=1e-3, atol=1e-4 * largest)
    policy.model.zero_grad()


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("family", [*SHARING, *PLAIN])
def test_logprobs_and_gradients_equal_plain_transformers(tiny, tmp_path, family, rank):
    data = branching_data()
    expected = by_transformers(policy_of(tiny(family), rank), tiny(family), tmp_path, data, 0.7)
    for backend in [
        {"token_budget": 1},
        {"token_budget": 16},
        {"token_budget": 4096},
        {"token_budget": 16, "gradient_checkpointing": True},
        {"token_budget": 40, "prefix_tree": False},
    ]:
        policy = policy_of(tiny(family), rank, **backend)
        result = LocalLearner(policy).forward_backward(data, LOSS, 0.7)
        assert_agree(policy, result, *expected)
        shares = family in SHARING and backend.get("prefix_tree", True)
        assert (result.computed_tokens < result.flat_tokens / 2) == shares


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_trees_wider_and_deeper_than_one_attention_tile(tiny, tmp_path, family):
    data = [datum for seed in range(3) for datum in branching_data(seed, stem=150)]
    policy = policy_of(tiny(family), token_budget=500)
    expected = by_transformers(policy, tiny(family), tmp_path, data)
    assert_agree(policy, LocalLearner(policy).forward_backward(data, LOSS, 1.0), *expected)


def test_the_real_model_equals_plain_transformers(smol, tmp_path):
    policy = policy_of(smol, token_budget=12, dtype="float32")
    ask = "<|im_start|>user\nName a colour, and say what has it.<|im_end|>\n<|im_start|>assistant\n"
    prompt = policy.tokenizer.encode(ask)
    data = []
    for advantage, text in [(1, "Red, like a rose."), (-1, "Red, like blood."), (0.5, "The sky.")]:
        reply = policy.tokenizer.encode(text)
        data.append(Datum(prompt + reply, [0.0] * len(prompt) + [1.0] * len(reply), advantage))
    expected = by_transformers(policy, smol, tmp_path, data)
    result = LocalLearner(policy).forward_backward(data, LOSS, 1.0)
    assert_agree(policy, result, *expected)
    assert result.computed_tokens < result.flat_tokens / 2


def test_gradients_add_up_over_separate_calls(tiny, tmp_path):
    data, policy = branching_data(), policy_of(tiny())
    _, expected = by_transformers(policy, tiny(), tmp_path, data)
    learner = LocalLearner(policy)
    for part in (data[:1], data[1:8], data[8:]):
        learner.forward_backward(part, LOSS, 1.0)
    torch.testing.assert_close(gradients(policy.model), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("algo", [{"objective": "gspo", "clip_low": 0.5}, {"entropy": 0.5}])
def test_losses_over_whole_replies_survive_the_tree(tiny, algo):
    data = [
        Datum(d.tokens, d.weights, d.advantage, old_logprobs=[-6.0] * len(d.targets))
        for d in branching_data()
    ]
    plain, tree = policy_of(tiny(), prefix_tree=False), policy_of(tiny(), token_budget=3)
    loss = PolicyLoss(AlgoConfig(**algo))
    expected = LocalLearner(plain).forward_backward(data, loss, 1.0)
    result = LocalLearner(tree).forward_backward(data, loss, 1.0)
    assert result.loss == pytest.approx(expected.loss, rel=1e-4)
    assert_agree(tree, result, expected.logprobs, gradients(plain.model))


def peak_saved_bytes(policy, data):
    """The most that autograd holds at once, apart from the weights."""
    weights = {p.untyped_storage().data_ptr() for p in policy.model.parameters()}
    holders, sizes, peak = Counter(), {}, 0

    class Held:
        def __init__(self, tensor):
            nonlocal peak
            self.tensor, self.key = tensor.detach(), tensor.untyped_storage().data_ptr()
            sizes[self.key] = tensor.untyped_storage().nbytes() * (self.key not in weights)
            holders[self.key] += 1
            peak = max(peak, sum(sizes[key] for key in holders))

        def __del__(self):
            holders[self.key] -= 1
            if not holders[self.key]:
                del holders[self.key]

    with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
        LocalLearner(policy).forward_backward(data, LOSS, 1.0)
    return peak


def chain(length):
    return [Datum([2 + i % 250 for i in range(length)], [0.0] + [1.0] * (length - 1), 1.0)]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_memory_is_linear_in_a_sequences_length(tiny, family):
    policy = policy_of(tiny(family), token_budget=200)
    assert peak_saved_bytes(policy, chain(3200)) < 8.2 * peak_saved_bytes(policy, chain(400))


def test_a_layer_keeps_little_more_than_the_outputs_of_its_products(tiny):
    def kept(layers, tokens):
        model = tiny("qwen3", **WIDE | {"num_hidden_layers": layers})
        return peak_saved_bytes(policy_of(model, dtype="bfloat16"), chain(tokens + 1))

    per_token = ((kept(3, 400) - kept(3, 200)) - (kept(2, 400) - kept(2, 200))) / 200
    hidden, q, kv, gate_up, ranks = 64, 256, 256, 192, 7 * 4
    assert per_token <= 2 * (2 * hidden + 2 * (q + kv) + q + gate_up + ranks) + 4 * 4


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_short_memory_lowers_the_budget_and_checkpoints_with_the_same_gradients(
    tiny, monkeypatch, prefix_tree
):
    data = chain(1500) + branching_data()
    roomy, tight = (policy_of(tiny(**WIDE), prefix_tree=prefix_tree) for _ in range(2))
    plenty = peak_saved_bytes(roomy, data)
    monkeypatch.setattr(memory, "free_bytes", lambda _: plenty)
    assert peak_saved_bytes(tight, data) < 0.6 * plenty
    assert memory.plan_memory(tight, 1500).token_budget < tight.token_budget
    torch.testing.assert_close(gradients(tight.model), gradients(roomy.model), atol=2e-3, rtol=1e-3)


def replies(count):
    return [Datum([7] * 20 + [i + 2] * 16, [0.0] * 20 + [1.0] * 16, 1.0) for i in range(count)]


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_activations_follow_the_token_budget_not_the_batch(tiny, prefix_tree):
    bounded = policy_of(tiny(), token_budget=80, prefix_tree=prefix_tree)
    small = peak_saved_bytes(bounded, replies(10))
    assert peak_saved_bytes(bounded, replies(100)) <= 1.05 * small
    unbounded = policy_of(tiny(), token_budget=9999, prefix_tree=prefix_tree)
    assert peak_saved_bytes(unbounded, replies(100)) > 5 * small


def test_gradient_checkpointing_keeps_fewer_activations(tiny):
    kept = [
        peak_saved_bytes(policy_of(tiny(), gradient_checkpointing=on), replies(10))
        for on in (False, True)
    ]
    assert kept[1] < kept[0] / 2


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(tiny, poison):
    learner = LocalLearner(policy_of(tiny()))
    learner.forward_backward(replies(2), LOSS, 1.0)
    learner.optim_step(AdamParams(0.01))

    def state():
        moments = [t for own in learner.optimizer.state.values() for t in own.values()]
        return [t.clone() for t in [*learner.trained.values(), *moments]]

    before = state()
    learner.forward_backward([Datum([3, 4, 5], [0, 1, 1], poison)], LOSS, 1.0)
    assert not math.isfinite(learner.optim_step(AdamParams(0.01)))
    assert all(map(torch.equal, state(), before)) and learner.version == 1
    learner.forward_backward(replies(2), LOSS, 1.0)
    assert math.isfinite(learner.optim_step(AdamParams(0.01)))


def test_a_stop_token_that_is_also_padding_is_trained(tiny):
    data = [Datum([9, 5, 6, 1], [0, 1, 1, 1], 1.0), Datum([9] * 8, [0] + [1] * 7, 1.0)]
    for prefix_tree in (True, False):
        result = LocalLearner(policy_of(tiny(), prefix_tree=prefix_tree)).logprobs(data, 1.0)
        assert list(map(len, result.logprobs)) == [3, 7]


def test_full_weights_keep_updates_that_bfloat16_would_round_away(tiny):
    policy = policy_of(tiny(), rank=0, dtype="bfloat16")
    learner, weight = LocalLearner(policy), policy.decoder.norm.weight
    learner.forward_backward(replies(3), LOSS, 1.0)
    learner.optim_step(AdamParams(1e-5))
    assert (weight - 1).abs().max().item() == pytest.approx(1e-5, rel=0.02)


def test_what_a_container_already_uses_is_not_free(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("9000\n")
    (tmp_path / "memory.stat").write_text("anon 5000\nfile 3000\nshmem 1000\n")
    monkeypatch.setattr("stemloop.model.hardware.CGROUP", tmp_path)
    assert memory.free_bytes(torch.device("cpu")) == 3000
