"""Stemloop's parts of the GPU benchmark, with default settings. Each yields figures by name."""

from collections.abc import Iterator
from statistics import median

from benchmarks.common.workloads import ALPHA, PROMPTS, RANK, prompts
from benchmarks.training import gpu_workloads as workloads
from benchmarks.training import our_side
from benchmarks.training.gpu_workloads import REPLY, Episode, Setup, timed
from stemloop.learner.config import AlgoConfig
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import PolicyLoss
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.loading import load_policy
from stemloop.model.resolve import resolve_model
from stemloop.protocols import Sampler
from stemloop.records import AdamParams, Datum, SamplingParams
from stemloop.sampler.sampler import local_sampler

Figures = Iterator[tuple[str, dict]]
LOSS = PolicyLoss(AlgoConfig())


def load(setup: Setup):
    backend, lora = BackendConfig(device=setup.device), LoraConfig(rank=RANK, alpha=ALPHA)
    return load_policy(resolve_model(setup.folder), None, backend, lora)


def play(sampler: Sampler, episodes: list[Episode]) -> tuple[int, int]:
    """The sampled tokens and the sampler's steps. A turn starts as soon as the one before ends."""
    running, tokens, steps = {}, 0, 0

    def submit(index: int, turn: int, prompt: list[int]) -> None:
        length = episodes[index].turns[turn][0]
        params = SamplingParams(length, 1.0, frozenset(), keep_kv_cache=True)
        running[index, turn] = sampler.submit(prompt, index * workloads.TURNS + turn, params)

    for index, episode in enumerate(episodes):
        submit(index, 0, episode.prompt)
    while running:
        steps += sampler.step()
        for index, turn in [key for key, future in running.items() if future.done()]:
            reply = running.pop((index, turn)).result()
            tokens += len(reply.tokens)
            if turn + 1 < workloads.TURNS:
                result = episodes[index].turns[turn][1]
                submit(index, turn + 1, [*reply.prompt, *reply.tokens, *result])
    return tokens, steps


def sampling(setup: Setup) -> Figures:
    sampler = local_sampler(load(setup))
    runs = [workloads.episodes(setup, seed, tasks=8) for seed in range(1 + setup.repeats)]

    def work(run: int) -> tuple[int, int]:
        sampler.reset()
        return play(sampler, runs[run])

    timing, counts = timed(work, setup.repeats)
    tokens, steps = map(sum, zip(*counts, strict=True))
    ideal = sum(max(sum(n for n, _ in episode.turns) for episode in run) for run in runs[1:])
    rate = tokens / sum(timing["all"])
    yield "sampling", timing | {"tokens_per_second": rate, "passes_over_ideal": steps / ideal}


def time_pass(setup: Setup, learner: LocalLearner, batches: list[list[Datum]]) -> tuple[dict, list]:
    """Forward and backward over each batch, of which the first warms up. Also gives log-probs."""
    timing, done = timed(
        lambda run: learner.forward_backward(batches[run], LOSS, 1.0), len(batches) - 1
    )
    flops = sum(workloads.tree_flops(setup.config, batch) for batch in batches[1:])
    share = flops / sum(timing["all"]) / setup.peak_flops
    return timing | {"share": share, "computed_tokens": done[-1].computed_tokens}, done[-1].logprobs


def training(setup: Setup) -> Figures:
    learner, seeds = LocalLearner(load(setup)), range(1 + setup.repeats)
    figures, logprobs = time_pass(setup, learner, [workloads.agent_batch(setup, s) for s in seeds])
    yield "agent_pass", figures | {"logprobs": logprobs[0]}
    batches = [workloads.episode_batch(setup, seed, tasks=2) for seed in seeds]
    yield "episodes_pass", time_pass(setup, learner, batches)[0]


def long(setup: Setup) -> Figures:
    learner = LocalLearner(load(setup))

    def train(tokens: int) -> dict:
        batches = [[workloads.conversation(setup, seed, setup.length(tokens))] for seed in (0, 1)]
        return time_pass(setup, learner, batches)[0]

    # The slope leaves out the weights and the logits. Chains this short need no checkpointing.
    short, longer = train(2000), train(4000)
    yield "activations", {"mb_per_token": (longer["peak_gb"] - short["peak_gb"]) * 1000 / 2000}
    figures = train(32_000)
    yield "long", figures | {"grad_norm": learner.optim_step(AdamParams(1e-5))}


def step(setup: Setup) -> Figures:
    chats = prompts("agent", (2 + setup.repeats) * PROMPTS, None)
    # The second step is the first with an optimizer's state and a changed adapter.
    first, _, *rows = our_side.run(setup.folder, chats, REPLY, {"device": setup.device})
    names = ("sample_seconds", "update_seconds", "sampled_tokens", "logprob_gap")
    figures = {name: median(row[name] for row in rows) for name in names}
    seconds = [row["step_seconds"] for row in rows]
    timing = {"seconds": median(seconds), "all": seconds, "first": first["step_seconds"]}
    yield "step", figures | timing | {"peak_gb": workloads.peak_gb()}
