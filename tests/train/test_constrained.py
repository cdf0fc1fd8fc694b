"""Sampling and training under a grammar: the sampler's mask is the learner's."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from constrained import check_constrained_run, constrained, response_format, schema
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from support import (
    assert_same_turns,
    noise,
    policy_of,
    read_jsonl,
    run_benchmark,
    untimed,
    write_jsonl,
)
from tiny_models import EOS, VOCAB, WIDE

import stemloop as sl
from stemloop.chat.template import ChatFormat
from stemloop.learner.learner import LocalLearner
from stemloop.model import lm_head
from stemloop.model.grammar import reply_grammar
from stemloop.records import Datum, Request, SamplingParams
from stemloop.sampler.sampler import PlainSampler, TreeSampler
from stemloop.train.advantages import turns_to_data

PROMPT, TEMPERATURE = [40, 41, 42], 0.8
PARAMS = SamplingParams(60, TEMPERATURE, frozenset({EOS}))


def sample(sampler, params=PARAMS):
    """Replies to one prompt under two grammars and under none, and the passes that they took."""
    chat = ChatFormat(sampler.policy.tokenizer, uses_tools=False)
    formats = [response_format("temperature"), response_format("a", "b")]
    grammars = [reply_grammar(chat, PROMPT, [], {"response_format": each}) for each in formats]
    settings = [replace(params, grammar=g) for g in grammars] + [replace(params, max_new_tokens=5)]
    futures = [sampler.submit(PROMPT, seed, settings[seed % 3]) for seed in range(9)]
    return sum(iter(sampler.step, False)), [future.result() for future in futures]


def plain_scores(policy, turn):
    """Log-probs and entropies by transformers, llguidance and a masked `log_softmax` alone."""
    ids = torch.tensor([[*turn.prompt, *turn.tokens]])
    logits = policy.model(input_ids=ids).logits[0, len(turn.prompt) - 1 : -1].float() / TEMPERATURE
    masks = np.ones((len(turn.tokens), VOCAB), bool)
    if turn.grammar:
        matcher = LLMatcher(from_tokenizer(policy.tokenizer, VOCAB), turn.grammar)
        for mask, token in zip(masks, turn.tokens, strict=True):
            mask[:] = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:VOCAB]
            # As vLLM checks a token. SGLang would end a reply whose matcher has stopped.
            assert not matcher.is_stopped() and matcher.try_consume_tokens([token])
    logprobs = logits.masked_fill(~torch.from_numpy(masks), -1e9).log_softmax(-1)
    return logprobs[range(len(masks)), turn.tokens], -(logprobs.exp() * logprobs).sum(-1)


def gradient(policy):
    return torch.cat([p.grad.flatten() for p in policy.trained_parameters().values()])


@pytest.mark.parametrize("guesses", [False, True])
def test_both_samplers_give_the_same_replies_and_forced_tokens_share_a_pass(tiny, guesses):
    params = replace(PARAMS, keep_kv_cache=guesses)
    _, expected = sample(PlainSampler(policy_of(tiny(), prefix_tree=False)))
    _, turns = sample(sampler := TreeSampler(policy_of(tiny())), params)
    assert_same_turns(turns, expected)
    assert [turn.finish for turn in turns] == ["stop", "stop", "length"] * 3
    future = sampler.submit([7], 0, replace(params, grammar=turns[0].grammar))
    passes = sum(iter(sampler.step, False))
    assert "temperature" in json.loads(sampler.policy.tokenizer.decode(future.result().tokens[:-1]))
    assert passes <= len(future.result().tokens) - 8


def test_penalties_and_a_bias_hold_through_speculation(tiny):
    params = SamplingParams(30, 0, frozenset(), keep_kv_cache=True, frequency_penalty=1.5)
    params = replace(params, logit_bias=tuple((token, 50.0) for token in (5, 6, 7)))
    samplers = TreeSampler(policy_of(tiny())), PlainSampler(policy_of(tiny(), prefix_tree=False))
    (turns,), (expected,) = (each.sample([Request(PROMPT, [0])], params) for each in samplers)
    assert_same_turns(turns, expected)
    assert set(turns[0].tokens) == {5, 6, 7}


@pytest.mark.parametrize("entropy", [0, 0.3])
@pytest.mark.parametrize(
    ("family", "rank", "tree"),
    [("llama", 4, True), ("llama", 0, True), ("gemma2", 4, True), ("llama", 4, False)],
)
def test_logprobs_and_gradients_are_a_masked_softmaxs(
    tiny, family, rank, tree, entropy, monkeypatch
):
    class Loss:
        needs_entropy = bool(entropy)

        def __call__(self, datum, logprobs, entropies):
            return datum.advantage * logprobs.sum() + entropy * entropies.sum()

    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", 7 * VOCAB)
    _, turns = sample(TreeSampler(policy_of(tiny(family), rank)))
    data = [Datum.of(turn, advantage=i - 4) for i, turn in enumerate(turns)]
    ours = policy_of(tiny(family), rank, prefix_tree=tree, token_budget=32)
    plain = policy_of(tiny(family), rank, prefix_tree=False)
    found = LocalLearner(ours).forward_backward(data, Loss(), TEMPERATURE)
    for datum, turn, logprobs in zip(data, turns, found.logprobs, strict=True):
        expected, entropies = plain_scores(plain, turn)
        assert logprobs == pytest.approx(turn.logprobs, abs=1e-4)  # so the ratio is 1
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        Loss()(datum, expected, entropies).backward()
    assert (gradient(ours) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


@pytest.mark.parametrize("trained", [False, True])
def test_a_bfloat16_head_is_exact_among_the_allowed_tokens(trained):
    torch.manual_seed(0)
    weight = torch.randn(VOCAB, WIDE["hidden_size"]).bfloat16()
    hidden = (3 * torch.randn(4, WIDE["hidden_size"])).bfloat16().float()
    logits = (plain := hidden.clone().requires_grad_()) @ weight.float().T
    allowed = logits < logits.quantile(0.8, 1, keepdim=True)  # all far below the top logit
    masks = [np.packbits(row, bitorder="little").tobytes() for row in allowed.numpy()]
    expected, targets = logits.masked_fill(~allowed, -torch.inf).log_softmax(-1).max(-1)
    head = lm_head.ChunkedLMHead(weight.requires_grad_(trained), None, 1.0, False)
    found = head.score(hidden.requires_grad_(), torch.arange(4), targets, masks)[:, 0]
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    (found.sum() + expected.sum()).backward()
    assert (hidden.grad - plain.grad).norm() < 0.02 * plain.grad.norm()


def test_each_turn_of_a_merged_datum_keeps_its_own_grammar(tiny):
    policy, turns = policy_of(tiny()), []
    sampler, prompt = TreeSampler(policy), PROMPT
    for grammar in ("start: /[a-c]{4}/", None, "start: /[0-9]{3}/"):
        params = replace(PARAMS, max_new_tokens=6, grammar=grammar)
        turns += sampler.sample([Request(prompt, [0])], params)[0]
        prompt = [*prompt, *turns[-1].tokens, 9]
    (datum,) = turns_to_data(turns)
    (found,) = LocalLearner(policy).logprobs([datum], TEMPERATURE).logprobs
    assert found == pytest.approx(datum.sampler_logprobs, abs=1e-4)
    wrong = replace(turns[1], grammar=turns[0].grammar)
    with pytest.raises(sl.InputError, match="grammar does not allow"):
        LocalLearner(policy).logprobs([Datum.of(wrong)], TEMPERATURE)


def test_grpo_keeps_to_each_schema_and_resumes(job, tmp_path):
    job = constrained(job)
    check_constrained_run(whole := sl.grpo(**job))
    sl.grpo(**job | {"out": tmp_path / "parts", "steps": 1})
    assert untimed(sl.grpo(**job | {"out": tmp_path / "parts"}).metrics) == untimed(whole.metrics)


def test_a_run_from_before_grammars_resumes_without_them(job):
    sl.grpo(**(job := constrained(job) | {"max_new_tokens": 6}) | {"steps": 1})
    manifest = job["out"] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"data_rules": 1}))
    sl.grpo(**job)
    before, after = (read_jsonl(job["out"] / f"rollouts/train-00000{i}.jsonl") for i in (1, 2))
    for rows, is_json in ((before, True), (after, False)):
        assert all(row["messages"][-1]["content"].lstrip()[:1] == "{" for row in rows) == is_json


def test_strict_survives_ingest_and_curate(tmp_path):
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": schema("a"), "strict": True},
    }
    flat = {"type": "function", **tool["function"]}  # as the Responses API has it
    rows = [
        {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]}
        | {"tools": [given]}
        for ask, answer, given in [("Is it far?", "No.", tool), ("Book me a room", "Done", flat)]
    ]
    sl.ingest(write_jsonl(tmp_path / "logs.jsonl", rows), out=tmp_path / "traces.jsonl")
    sl.curate(tmp_path / "traces.jsonl", out=tmp_path / "data")
    files = sorted((tmp_path / "data").rglob("*.jsonl"))
    found = [row["tools"] for file in files for row in read_jsonl(file) if "tools" in row]
    assert len(found) >= 4 and all(tools == [tool] for tools in found)


def test_a_teacher_is_masked_like_the_student(job, tiny):
    job = constrained(job) | {"steps": 1, "teacher": tiny()}
    assert abs(sl.grpo(**job).metrics[-1]["teacher_kl"]) < 1e-5


def test_eval_forces_a_call_in_the_first_turn_only_and_then_the_schema(tiny, tmp_path):
    def look(count: int) -> str:
        """Look something up."""
        return "found"

    fields = {"response_format": response_format("a"), "tool_choice": "required"}
    data = write_jsonl(tmp_path / "t.jsonl", [{"prompt": f"say {i}"} | fields for i in range(4)])
    env = sl.Env(tools=[look], rewards={"noise": noise}, max_turns=3)
    options = {"max_new_tokens": 200, "temperature": 1.0, "out": tmp_path / "e"}
    sl.evaluate(model=tiny(), env=env, data=data, **options)
    rows = [row for row in read_jsonl(tmp_path / "e/traces.jsonl") if row["status"] == "ok"]
    assert rows
    for row in rows:
        assert row["meta"]["request"] == fields
        assert row["messages"][1]["tool_calls"][0]["function"]["name"] == "look"
        assert json.loads(row["messages"][-1]["content"]).keys() == {"a"}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"type": "json"}, "whose type is json_object or json_schema$"),
        (
            {"type": "json_schema", "json_schema": {"name": "n", "schema": {"not": schema()}}},
            "the keyword not ",
        ),
    ],
)
def test_a_bad_schema_is_refused_before_the_model_is_loaded(job, given, cause, monkeypatch):
    monkeypatch.setattr("stemloop.model.loading.load_policy", None)
    rows = [{"id": "fine", "prompt": "a"}, {"id": "odd", "prompt": "b", "response_format": given}]
    with pytest.raises(sl.InputError, match=f"task odd: response_format.*{cause}"):
        sl.grpo(**job | {"data": write_jsonl(job["data"], rows)})


@pytest.mark.slow
def test_the_benchmark_runs(tiny):
    options = f"--model {tiny()} --replies 1 3 --max-new-tokens 8 --rounds 1"
    assert run_benchmark("sampling.constrained", *options.split()).count("% time") == 16


@pytest.mark.parametrize("given", [False, "FALSE"])  # the latter is a spreadsheet's
def test_a_task_can_forbid_parallel_calls(tiny, tmp_path, monkeypatch, given):
    seen = []

    def spy(chat, prompt, tools, fields):
        seen.append((bool(tools), fields))
        return reply_grammar(chat, prompt, tools, fields)

    monkeypatch.setattr("stemloop.rollout.model_player.reply_grammar", spy)
    row = {"prompt": "Go.", "answer": "1", "parallel_tool_calls": given}
    write_jsonl(data := tmp_path / "t.jsonl", [row | {"tools": [{"name": "f"}]}, row])
    sl.evaluate(model=tiny(), env="math", data=data, max_new_tokens=2, out=tmp_path / "eval")
    assert {(tools, str(fields)) for tools, fields in seen} == {
        (True, "{'parallel_tool_calls': False}"),
        (False, "{}"),  # OpenAI refuses the field without tools
    }
