"""FSDP2 over gloo, in real processes, held to the learner of one process."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest
import torch
from constrained import check_constrained_run, constrained
from safetensors.torch import load_file
from support import branching_data, byte_tokenizer, free_port, save_tiny, write_jsonl
from tiny_models import SIZES
from transformers import AutoModelForCausalLM, AutoTokenizer

import stemloop as sl
from stemloop.backends.fsdp.backend import run_with_restarts
from stemloop.backends.fsdp.spawn import SpawnedGroup
from stemloop.backends.fsdp.worker_group import KeepReference, LoadLearner, Unload
from stemloop.errors import RankLost, StemloopError
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.loading import load_policy
from stemloop.model.resolve import resolve_model
from stemloop.protocols import Weights
from stemloop.records import AdamParams, SamplingParams
from stemloop.sampler.sampler import local_sampler
from stemloop.workers.client import WorkerLearner, WorkerSampler
from stemloop.workers.messages import LoadSampler, ModelSpec

LOSS = PolicyLoss(AlgoConfig(objective="cispo"))
# With so large an epsilon, the update is the gradient: plain Adam would hide a wrong scale.
PLAIN = AdamParams(lr=1e2, betas=(0.0, 0.999), eps=1e4, grad_clip=1e9)


@pytest.fixture(scope="module")
def groups():
    made = {n: SpawnedGroup(BackendConfig(workers=n, device="cpu", timeout=120)) for n in (2, 3)}
    yield made
    for group in made.values():
        group.close()


def pair(group, model, rank=4, sampler=False, **backend):
    """The same model in one process, and on the group."""
    config = BackendConfig(**{"device": "cpu", "token_budget": 12, **backend})
    spec = ModelSpec(resolve_model(model), config, LoraConfig(rank=rank, alpha=8), 0)
    alone = LocalLearner(load_policy(spec.source, None, config, spec.lora), True)
    _, uses_prefix_tree = group.query(LoadLearner(spec), tuple[str, bool])
    group.send(KeepReference())
    if sampler:
        group.send(LoadSampler(spec))
    return alone, WorkerLearner(group, byte_tokenizer(), uses_prefix_tree)


def weights(learner, folder):
    folder.mkdir(exist_ok=True)
    learner.save(folder, optimizer=False)
    return load_file(next(folder.glob("*model.safetensors")))


def assert_same_steps(alone, shared, folder, batches, close=1e-4, adam=PLAIN):
    start = weights(alone, folder / "start")
    for data in batches:
        theirs, ours = (each.forward_backward(data, LOSS, 0.8) for each in (alone, shared))
        for a, b in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert a == pytest.approx(b, abs=10 * close)
        assert ours.loss == pytest.approx(theirs.loss, abs=100 * close)
        assert shared.optim_step(adam) == pytest.approx(alone.optim_step(adam), rel=close)
    theirs, ours = weights(alone, folder / "alone"), weights(shared, folder / "shared")
    moved = max((theirs[name] - start[name]).abs().max() for name in start)
    assert moved > 1e-3
    torch.testing.assert_close(ours, theirs, atol=10 * close * moved, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "family", "options"),
    [
        (2, "llama", {}),
        (3, "llama", {"rank": 0}),
        (3, "qwen3", {"rank": 1, "gradient_checkpointing": True}),  # two ranks' shards are empty
        (2, "qwen3", {"rank": 0, "gradient_checkpointing": True, "cpu_offload": True}),
        (2, "gemma3", {"rank": 0}),
        (3, "gptj", {}),
        (2, "qwen3_5", {"gradient_checkpointing": True}),
        (2, "qwen3_moe", {}),
        (3, "nemotron_h", {"rank": 0}),
        (2, "gemma4", {}),
        (2, "llama", {"rank": 0, "prefix_tree": False}),
        (2, "llama", {"quantize": "4bit"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_ranks_make_the_updates_of_one_process(groups, tiny, tmp_path, ranks, family, options):
    alone, shared = pair(groups[ranks], tiny(family), **options)
    # The last batch leaves all ranks but one with nothing to train.
    batches = [branching_data(0), branching_data(1), branching_data(2)[:1]]
    assert_same_steps(alone, shared, tmp_path, batches)
    for reference in (True, False):
        found, expected = (x.logprobs(batches[0], 1.0, reference) for x in (shared, alone))
        assert found.logprobs[0] == pytest.approx(expected.logprobs[0], abs=1e-3)
    assert (found.computed_tokens < found.flat_tokens / 2) == alone.policy.uses_prefix_tree


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.slow
def test_mixed_precision_on_ranks_is_near_that_of_one_process(groups, tiny, tmp_path, rank):
    alone, shared = pair(groups[2], tiny(), rank, dtype="bfloat16")
    assert_same_steps(alone, shared, tmp_path, [branching_data()], close=0.02)
    assert {t.dtype for t in weights(shared, tmp_path / "shared").values()} == {torch.float32}


@pytest.mark.parametrize("rank", [1, 0])
@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_number_of_ranks(groups, tiny, tmp_path, rank):
    adam, model = AdamParams(lr=1e-2, eps=1e-3, grad_clip=0.5), tiny("qwen3")
    whole, two = pair(groups[2], model, rank)
    one, three = pair(groups[3], model, rank)
    last = None
    for step, learner in enumerate([two, three, one, two]):
        if last:
            learner.restore(last)
        assert_same_steps(whole, learner, tmp_path, [branching_data(step)], adam=adam)
        (last := tmp_path / str(step)).mkdir()
        learner.save(last, optimizer=True)
    shards = sorted((tmp_path / "1/optimizer").iterdir())
    assert [file.suffix for file in shards] == [".safetensors"] * 3
    shards[1].unlink()
    with pytest.raises(sl.InputError, match="delete it to resume"):
        one.restore(tmp_path / "1")


@pytest.mark.slow
def test_every_rank_samples_as_one_process_would(groups, tiny):
    alone, shared = pair(groups[2], tiny(), sampler=True)
    samplers, turns = [local_sampler(alone.policy), WorkerSampler(groups[2])], []
    for learner, sampler in zip((alone, shared), samplers, strict=True):
        learner.forward_backward(branching_data(), LOSS, 1.0)
        learner.optim_step(AdamParams(lr=0.05))
        sampler.load(Weights(7, learner.snapshot().tensors))
        asked = [
            sampler.submit([5, 6 + i % 3], i, SamplingParams(8, 1.0, frozenset())) for i in range(6)
        ]
        while sampler.step():
            pass
        turns.append([(reply.result().tokens, reply.result().version) for reply in asked])
    assert turns[0] == turns[1]


@pytest.mark.slow
def test_an_interrupt_waits_for_the_ranks_so_that_they_can_still_save(groups, tiny, tmp_path):
    alone, shared = pair(groups[2], tiny(), sampler=True)
    sampler, late = WorkerSampler(groups[2]), groups[2].processes[1]
    reply = sampler.submit([5, 6], 0, SamplingParams(4, 1.0, frozenset()))
    late.send_signal(signal.SIGSTOP)
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    threading.Timer(0.5, late.send_signal, [signal.SIGCONT]).start()
    with pytest.raises(KeyboardInterrupt):
        while not reply.done():
            sampler.step()
    assert_same_steps(alone, shared, tmp_path, [branching_data()])


@pytest.mark.slow
def test_ranks_sample_and_train_under_the_same_masks(job):
    check_constrained_run(sl.grpo(**constrained(job) | {"backend.workers": 2}))


@pytest.mark.slow
def test_ranks_compute_in_fp32_from_a_gemma_that_is_stored_in_bf16(groups, tiny, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny("gemma"), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny("gemma")).save_pretrained(tmp_path)
    passes = [each.logprobs(branching_data(), 1.0) for each in pair(groups[2], str(tmp_path))]
    for ours, theirs in zip(*(done.logprobs for done in passes), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_no_rank_holds_the_whole_model(groups, tmp_path):
    def held():
        status = (open(f"/proc/{p.pid}/status").read() for p in groups[3].processes)  # noqa: SIM115
        return [int(text.split("RssAnon:")[1].split()[0]) * 1024 for text in status]

    sizes = SIZES | {"hidden_size": 1024, "intermediate_size": 8448, "num_hidden_layers": 6}
    model = save_tiny(tmp_path, "llama", **sizes)
    groups[3].send(Unload())
    before, spec = (
        held(),
        ModelSpec(resolve_model(model), BackendConfig(device="cpu"), LoraConfig(), 0),
    )
    groups[3].send(LoadLearner(spec))
    whole = (tmp_path / "model.safetensors").stat().st_size
    assert all(0.25 < (now - was) / whole < 0.55 for was, now in zip(before, held(), strict=True))
    (tmp_path / "model.safetensors").unlink()


def trained(run):
    return [(row["step"], row["loss"], row["grad_norm"]) for row in run.metrics if "lr" in row]


def assert_same_training(ours, theirs):
    for a, b in zip(trained(ours), trained(theirs), strict=True):
        assert a == pytest.approx(b, abs=1e-3)


@pytest.mark.slow
def test_a_killed_rank_restarts_the_run_and_leaves_no_process(job, tmp_path):
    job |= {"steps": 4, "save_every": 2, "algo.kl": 0.1}
    before, steps = set(psutil.Process().children()), []

    def kill(row):
        steps.append(row["step"])
        if steps == [1, 2, 3]:
            max(set(psutil.Process().children()) - before, key=lambda p: p.pid).kill()

    run = sl.grpo(**job | {"backend.workers": 2}, on_step=kill)
    assert steps == [1, 2, 3, 3, 4] and set(psutil.Process().children()) == before
    assert_same_training(run, sl.grpo(**job | {"out": tmp_path / "alone"}))


@pytest.mark.slow
def test_ranks_from_a_launchers_variables_train_and_stop_together(tiny, tmp_path):
    rows = [{"prompt": f"say {i}", "completion": f"it is {i}"} for i in range(9)]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    options = f"--model {tiny()} --data {data} --batch-size 4 --steps 100000 --out {tmp_path}/run"
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "stemloop", "sft", *options.split()],
            env=os.environ | shared | {"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    with closing(ranks[0].stderr), closing(ranks[1].stderr):
        assert any(line.startswith("train  3/") for line in ranks[0].stderr)
        for process in ranks:
            process.send_signal(signal.SIGTERM)
        assert [process.wait(120) for process in ranks] == [143, 0]
    done = len(trained(sl.Run(tmp_path / "run")))
    same = {"model": tiny(), "data": data, "batch_size": 4, "steps": done + 1}
    resumed, alone = (sl.sft(**same, out=tmp_path / name) for name in ("run", "alone"))
    assert resumed.metrics[0]["computed_tokens"] > alone.metrics[0]["computed_tokens"]
    assert_same_training(resumed, alone)


def test_4_bit_lora_trains_and_the_sampler_agrees(job):
    run = sl.grpo(**job | {"backend.quantize": "4bit"})
    rows = [row for row in run.metrics if row["phase"] == "train"]
    assert all(row["logprob_gap"] < 1e-3 < row["grad_norm"] for row in rows)
    config = BackendConfig(device="cpu", quantize="4bit")
    model = load_policy(resolve_model(run.path), None, config, None).model
    assert sum(p.dtype == torch.uint8 for p in model.parameters()) == 14
    with pytest.raises(sl.InputError, match="rank above 0"):
        load_policy(resolve_model(job["model"]), None, config, LoraConfig(rank=0))


def test_restarts_end_at_max_restarts():
    tries = []

    def train():
        tries.append(1)
        raise RankLost("rank 1 died")

    with pytest.raises(StemloopError, match=r"rank 1 died, and backend.max_restarts \(2\)"):
        run_with_restarts(BackendConfig(max_restarts=2), train)
    assert len(tries) == 3
