"""What Stemloop relies on in a server. docs/gpus.md says how to run these against a real one."""

import os
from pathlib import Path
from statistics import fmean

import pytest
import torch

from stemloop.backends.engines.process import AttachedServer
from stemloop.records import SamplingParams

REAL = {
    name: os.environ.get(f"STEMLOOP_TEST_ENGINE{name and '_' + name.upper()}")
    for name in ("", "url", "model", "folder", "rank", "sleep")
}
CLOSE = 0.05 if REAL["url"] else 1e-4
PROMPTS = [[40, 41, 42, 43], [40, 41, 50], [60]]
OPEN = frozenset()


@pytest.fixture(params=[REAL[""]] if REAL["url"] else ["vllm", "sglang"])
def engine(request):
    return request.param


@pytest.fixture(params=[int(REAL["rank"] or 4)] if REAL["url"] else [4, 0])
def rank(request, rig):
    rank, colocate = request.param, bool(REAL["sleep"])
    if url := REAL["url"]:
        rig.model, rig.folder = REAL["model"], Path(REAL["folder"] or rig.folder)
    rig.open([AttachedServer(url or rig.replica(rank, colocate).start())], rank, colocate=colocate)
    return rank


def test_tokens_and_log_probs_follow_the_learners_conventions(rank, rig):
    for temperature in (0.5, 1.0):
        for turn in rig.sample(PROMPTS, SamplingParams(20, temperature, OPEN)):
            assert (len(turn.tokens), turn.finish) == (20, "length")  # vLLM's default is 16
            assert fmean(rig.gaps(turn, temperature)) < CLOSE

    # Greedy replies have the log-probs of temperature 1.
    (greedy,) = rig.sample(PROMPTS[:1], SamplingParams(6, 0, OPEN))
    assert fmean(rig.gaps(greedy)) < CLOSE and max(greedy.logprobs) < 0

    # A stop token is the reply's last, with its log-prob.
    stop = greedy.tokens[2]
    (stopped,) = rig.sample(PROMPTS[:1], SamplingParams(6, 0, frozenset({stop})))
    assert stopped.finish == "stop" and len(stopped.logprobs) == len(stopped.tokens)
    assert stopped.tokens == greedy.tokens[: greedy.tokens.index(stop) + 1]

    # A group's members differ, and no top-k of the model's own narrows them.
    group = rig.sample(PROMPTS[:1] * 8, SamplingParams(4, 3.0, OPEN))
    assert len({tuple(turn.tokens) for turn in group}) == 8
    with torch.no_grad():
        logits = rig.policy.model(input_ids=torch.tensor(PROMPTS[:1])).logits[0, -1]
    assert {turn.tokens[0] for turn in group} - set(logits.topk(50).indices.tolist())


def test_new_weights_apply_to_a_prompt_that_was_cached(rank, rig):
    prompt, params = list(range(40, 80)), SamplingParams(16, 1.0, OPEN)  # longer than a cache block
    (before,) = rig.sample([prompt], params)
    rig.update(1, size=1.0 if rank else 0.1)
    (after,) = rig.sample([prompt], params)
    assert (before.version, after.version, set(after.versions)) == (0, 1, {1})
    assert fmean(rig.gaps(after)) < CLOSE < fmean(rig.gaps(before))
