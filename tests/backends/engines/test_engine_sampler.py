"""Updates under way, failures, sleep, and the check against the learner."""

import re
import shutil
import threading
from dataclasses import replace

import pytest
import support
import tiny_models
from backends.engines.standin import KEPT
from pydantic import ValidationError

from stemloop.backends.engines import replica as replicas
from stemloop.backends.engines.process import AttachedServer
from stemloop.backends.engines.sampler import EngineSampler
from stemloop.errors import InputError, StemloopError
from stemloop.model.config import BackendConfig
from stemloop.model.resolve import resolve_model
from stemloop.records import Datum, Request, SamplingParams
from stemloop.sampler.sampler import local_sampler

PROMPT, PARAMS = [40, 41, 42], SamplingParams(8, 1.0, frozenset())
WORD = SamplingParams(20, 1.0, frozenset({tiny_models.EOS}), grammar='start: "word: " /[a-z]{1,5}/')
GENERATE = ("completions", "/generate")
only_vllm = pytest.mark.parametrize("engine", ["vllm"])
only_sglang = pytest.mark.parametrize("engine", ["sglang"])


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(replicas, "RETRY", replace(replicas.RETRY, first_wait=0))


def stall(rig, replica, params=PARAMS):
    """A reply that is under way, and stays so."""
    replica.engine.held.add(tuple(PROMPT))
    (outcome,) = rig.send([PROMPT], params)
    support.until(lambda: replica.engine.stalled)
    return outcome


@only_vllm
def test_replies_are_those_of_the_local_sampler(rig):
    rig.open([rig.replica()])
    params = SamplingParams(12, 0.8, frozenset({tiny_models.EOS}))
    outcome = rig.sampler.submit(PROMPT, 7, params)
    rig.sampler.step()
    ((plain,),) = local_sampler(rig.policy).sample([Request(PROMPT, [7])], params)
    assert outcome.result(60).tokens == plain.tokens


@only_sglang
@pytest.mark.slow
def test_a_reply_goes_on_past_a_request_limit_and_past_the_models_own_end(rig, monkeypatch):
    rig.open([replica := rig.replica()])
    (whole,) = rig.sample([PROMPT], SamplingParams(8, 0, frozenset()))
    monkeypatch.setattr(replicas, "CHUNK_TOKENS", 5)
    monkeypatch.setattr(replica.engine, "eos", lambda: [whole.tokens[1]])
    replica.engine.calls.clear()
    (turn,) = rig.sample([PROMPT], SamplingParams(8, 0, frozenset({tiny_models.VOCAB})))
    assert (turn.tokens, turn.finish) == (whole.tokens, "length")
    assert [len(body["input_ids"]) for body in replica.asked(*GENERATE)][:3] == [3, 5, 10]


@pytest.mark.slow
def test_top_k_keeps_the_log_probs_from_before_the_cut_or_is_refused(rig, engine):
    rig.open([rig.replica(None)], None)
    (outcome,) = rig.send([PROMPT], SamplingParams(4, 1.0, frozenset(), top_k=1))
    if engine == "vllm":
        assert "before top_p or top_k" in str(outcome.exception(60))
    else:
        (greedy,) = rig.sample([PROMPT], SamplingParams(4, 0, PARAMS.stop))
        assert outcome.result(60).logprobs == pytest.approx(greedy.logprobs, abs=1e-4)


@only_vllm
def test_a_group_and_its_later_turns_stay_on_one_replica(rig):
    rig.open(replicas := [rig.replica(None), rig.replica(None)], None)
    rig.sample([[40, 41]] * 3 + [[50, 51]] * 3 + [[50, 51, 60]], PARAMS)
    seen = [[body["prompt"][0] for body in replica.asked(*GENERATE)] for replica in replicas]
    assert seen == [[40] * 3, [50] * 4]


@pytest.mark.slow
def test_a_reply_under_way_keeps_its_adapter_which_is_then_removed(rig):
    sampler = rig.open([replica := rig.replica()])
    outcome = stall(rig, replica)
    rig.update(1)
    assert len(replica.engine.adapters) == len(list(rig.folder.iterdir())) == 2
    replica.engine.held.clear()
    assert set(outcome.result(60).versions) == {0} and max(rig.gaps(outcome.result())) > 1e-3
    sampler.step()
    assert [folder.name for folder in rig.folder.iterdir()] == list(replica.engine.adapters)
    assert [name[:11] for name in replica.engine.adapters] == ["stemloop-v1"]
    replica.engine.calls.clear()
    rig.load(1)
    assert replica.engine.calls == []
    sampler.close()
    assert list(rig.folder.iterdir()) == []


def test_an_interrupted_reply_with_a_grammar_starts_again(rig, monkeypatch):
    monkeypatch.setattr(replicas, "CHUNK_TOKENS", 5)
    rig.open([replica := rig.replica(0)], 0)
    outcome = stall(rig, replica, WORD)
    monkeypatch.setattr(replica.engine, "held", HeldOnce(replica.engine))
    rig.update(1)
    turn = outcome.result(60)
    assert re.fullmatch(r"word: [a-z]+<\|im_end\|>", rig.policy.tokenizer.decode(turn.tokens))
    assert set(turn.versions) == {1} and max(rig.gaps(turn)) < 1e-4


class HeldOnce:
    """Holds replies until the server has other weights."""

    def __init__(self, engine):
        self.engine, self.version = engine, engine.version

    def __contains__(self, prompt):
        return prompt == tuple(PROMPT) and self.engine.version == self.version


@only_sglang
def test_a_server_that_refuses_or_ignores_a_grammar_is_found_out(rig):
    rig.open([replica := rig.replica(None, args=["--grammar-backend=xgrammar"])], None)
    for _ in ("refuses", "ignores"):
        (outcome,) = rig.send([PROMPT], WORD)
        assert "start it with --grammar-backend llguidance" in str(outcome.exception(60))
        replica.engine.options.grammars, replica.engine.ignores_grammars = "llguidance", True


def test_penalties_and_a_bias_reach_the_server(rig):
    rig.open([rig.replica(None)], None)
    params = SamplingParams(4, 0, frozenset(), logit_bias=((9, 100.0), (8, 50.0)))
    (turn,) = rig.sample([PROMPT], replace(params, presence_penalty=100.0))
    assert turn.tokens[:2] == [9, 8]


def test_a_reply_under_way_goes_on_with_new_full_weights(rig):
    rig.open([replica := rig.replica(0)], 0)
    outcome = stall(rig, replica)
    rig.update(1)
    turn = outcome.result(60)
    assert (turn.version, turn.versions) == (0, [0] * KEPT + [1] * (8 - KEPT))
    assert min(rig.gaps(turn)[:KEPT]) > 1e-4 > max(rig.gaps(turn)[KEPT:])
    assert len(list(rig.folder.iterdir())) == 1 and replica.starts == 1


@pytest.mark.slow
def test_on_a_shared_gpu_the_server_sleeps_while_the_learner_computes(rig, monkeypatch):
    sampler = rig.open([replica := rig.replica(colocate=True)], colocate=True)
    outcome, states = stall(rig, replica), []
    monkeypatch.setattr(rig.learner, "optim_step", lambda _: states.append(replica.engine.asleep))
    update = threading.Thread(target=sampler.learner.optim_step, args=(None,))
    update.start()
    update.join()
    (later,) = rig.send([[50, 51]], PARAMS)  # as the main thread does during an update
    assert states == [True] and replica.engine.asleep and not outcome.done()
    rig.update(1)
    assert outcome.result(60).versions == [0] * KEPT + [1] * (8 - KEPT)
    assert later.result(60).version == 1

    sampler.learner.logprobs([Datum([5, 6], [0, 1])], 1.0)  # with no `load` after it
    assert replica.engine.asleep
    assert rig.sample([[50]], PARAMS)[0].version == 1 and replica.starts == 1


@pytest.mark.parametrize(("engine", "rank"), [("vllm", 0), ("sglang", 4)])
@pytest.mark.slow
def test_a_dead_replica_is_started_again_with_the_current_weights(rig, rank):
    rig.open([replica := rig.replica(rank)], rank)
    rig.update(1)
    outcome = stall(rig, replica)
    replica.kill()
    assert outcome.result(120).version == 1 and max(rig.gaps(outcome.result())) < 1e-4
    replica.engine.crashed = True  # this time between two steps
    rig.update(2)
    assert max(rig.gaps(rig.sample([PROMPT], PARAMS)[0])) < 1e-4 and replica.starts == 3


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.slow
def test_an_attached_server_that_was_restarted_gets_the_weights_again(rig, rank):
    replica = rig.replica(rank)
    sampler = rig.open([AttachedServer(replica.start())], rank)
    rig.update(1)
    replica.engine.forget()
    assert max(rig.gaps(rig.sample([PROMPT], PARAMS)[0])) < 1e-4
    sampler.close()
    assert replica.engine.adapters == {}


@only_vllm
def test_retries_and_time_outs_are_bounded(rig):
    rig.open([replica := rig.replica(None, args=["--max-model-len=16"])], None)
    replica.engine.errors = [503, 429]
    assert len(rig.sample([PROMPT], PARAMS)[0].tokens) == 8 and replica.starts == 1
    replica.engine.errors = [503] * 9
    with pytest.raises(StemloopError, match=r"503.*tried 4 times"):
        rig.sample([PROMPT], PARAMS)
    replica.engine.errors, replica.engine.calls = [], []
    with pytest.raises(StemloopError, match="maximum context length is 16"):
        rig.sample([PROMPT * 4], PARAMS)
    assert len(replica.engine.calls) == 1


@only_vllm
@pytest.mark.slow
def test_a_hung_server_is_started_again(rig):
    rig.open([replica := rig.replica(None)], None, timeout=1.5)
    assert len(stall(rig, replica).result(120).tokens) == 8 and replica.starts > 1


@only_vllm
@pytest.mark.slow
def test_an_attached_server_that_stays_away_ends_the_run(rig):
    replica = rig.replica(None)
    sampler = rig.open([AttachedServer(url := replica.start())], None, timeout=1)
    replica.kill()
    outcomes = [sampler.submit(PROMPT, seed, PARAMS) for seed in range(2)]
    sampler.step()
    assert all("not back within backend.timeout" in str(o.exception(60)) for o in outcomes)
    with pytest.raises(StemloopError, match="not back"):
        sampler.step()
    with pytest.raises(InputError, match="Is it running"):
        rig.open([AttachedServer(url)], None)


def test_log_probs_from_before_the_temperature_are_found_at_the_start(rig, engine):
    args = ["--logprobs-mode=raw_logprobs"] if engine == "vllm" else []
    fix = "processed_logprobs" if engine == "vllm" else "without SGLANG_RETURN_ORIGINAL_LOGPROB"
    with pytest.raises(StemloopError, match=f"before the temperature.*{fix}"):
        rig.open([rig.replica(args=args, SGLANG_RETURN_ORIGINAL_LOGPROB="1")])


@only_vllm
@pytest.mark.slow
def test_engine_tolerance_lets_a_known_gap_pass(rig, tiny):
    rig.open([rig.replica(model=tiny(seed=1))], engine_tolerance=100)
    (turn,) = rig.sample([PROMPT], PARAMS)
    assert max(rig.gaps(turn)) > BackendConfig().engine_tolerance


@only_vllm
@pytest.mark.slow
def test_one_replica_with_another_model_is_found_at_the_start(rig, tiny):
    replicas = [rig.replica(), rig.replica(model=tiny(seed=1))]
    with pytest.raises(StemloopError, match="another model") as caught:
        rig.open(replicas)
    assert replicas[1].url in str(caught.value)


@pytest.mark.parametrize(("engine", "rank"), [("vllm", 4), ("sglang", 0)])
def test_an_update_that_is_not_applied_is_found_however_small(rig, rank, monkeypatch):
    """The gap stays far below the tolerance. An update within the noise puts the check off."""
    policy_of = support.policy_of
    monkeypatch.setattr(support, "policy_of", lambda *a, **k: policy_of(*a, trained=False, **k))
    replica = rig.replica(rank)
    replica.start()
    replica.engine.ignores_updates = True
    rig.open([AttachedServer(replica.url)], rank)
    for version, size in enumerate([0, 1e-7, 1e-4], 1):
        for tensor in rig.policy.trained_parameters().values():
            tensor.data[..., 0] += size * 10
        if version < 3:
            rig.load(version)
    with pytest.raises(StemloopError, match=r"by 0\.0\d+ a token.*does not apply the new weights"):
        rig.load(3)


def test_a_server_of_another_model_is_refused_but_not_one_of_a_copy(rig, tiny, tmp_path):
    for other in (tiny(seed=1), "org/other"):
        with pytest.raises(InputError, match=f"serves {other}, not {rig.model}"):
            rig.open([rig.replica(None, model=other)], None)
    rig.open([rig.replica(None, model=str(shutil.copytree(rig.model, tmp_path / "copy")))], None)
    assert len(rig.sample([PROMPT], PARAMS)[0].tokens) == 8


def test_a_server_that_kept_the_weights_of_another_run_is_refused(rig):
    attached = [AttachedServer(rig.replica(0).start())]
    rig.open(attached, 0)
    rig.update(1)
    rig.sampler.close()
    with pytest.raises(InputError, match=r"start it (again|on)"):
        rig.open(attached, None)
        rig.sample([PROMPT], PARAMS)


@only_vllm
def test_a_server_that_comes_back_with_another_model_stops_the_work(rig, tiny):
    rig.open([replica := rig.replica(None)], None)
    replica.argv = [tiny(seed=1) if word == rig.model else word for word in replica.argv]
    replica.kill()
    with pytest.raises(StemloopError, match="now serves"):
        rig.sample([PROMPT], PARAMS)


@pytest.mark.slow
def test_an_adapter_is_evaluated_without_a_learner(rig, engine, tmp_path):
    rig.open([rig.replica(None)], None)
    policy = support.policy_of(rig.model, prefix_tree=False)
    policy.save(tmp_path / "adapter")
    source, config = resolve_model(tmp_path / "adapter"), BackendConfig(engine=engine)
    rig.sampler = EngineSampler(config, [rig.replica(4)], source, None, 4, rig.folder)
    rig.stack.callback(rig.sampler.close)
    (turn,) = rig.sample([PROMPT], PARAMS)
    own = support.plain_logprobs(policy.model, Datum.of(turn)).tolist()
    assert turn.logprobs == pytest.approx(own, abs=1e-4) and max(rig.gaps(turn)) > 1e-3
    rig.sampler.close()
    assert (tmp_path / "adapter" / "adapter_config.json").exists()


@pytest.mark.slow
def test_the_key_of_an_attached_server_comes_from_the_environment(rig, monkeypatch):
    attached = [AttachedServer(rig.replica(None, key="open-sesame").start() + "/v1")]
    with pytest.raises(InputError, match="STEMLOOP_ENGINE_KEY"):
        rig.open(attached, None)
    monkeypatch.setenv("STEMLOOP_ENGINE_KEY", "open-sesame")
    rig.open(attached, None)
    assert len(rig.sample([PROMPT], PARAMS)[0].tokens) == 8


@only_vllm
@pytest.mark.parametrize(
    ("served", "rank", "fix"),
    [
        (4, 0, "VLLM_SERVER_DEV_MODE=1"),
        (0, 4, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (4, 16, "--max-lora-rank"),
    ],
)
@pytest.mark.slow
def test_a_server_that_lacks_a_setting_is_told_which(rig, served, rank, fix):
    with pytest.raises(StemloopError, match=fix):
        rig.open([rig.replica(served)], rank)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"engine_urls": ["http://me:secret@gpu:8000"]}, "STEMLOOP_ENGINE_KEY"),
        ({"engine_urls": ["gpu:8000"]}, "http://HOST:PORT"),
        ({"engine_urls": ["http://gpu:1"] * 2}, "twice"),
        ({"engine_urls": ["http://gpu:1"], "engine_python": "python"}, "leave out engine_python"),
        ({"engine_args": ["--api_key=secret"]}, "leave out --api-key"),
        ({"engine": "stemloop", "engine_python": "python"}, "need engine=vllm"),
    ],
)
def test_bad_options_are_refused(options, fix):
    with pytest.raises(ValidationError, match=fix):
        BackendConfig(**{"engine": "vllm"} | options)
