import json
import math
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import httpx2
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from support import free_port, plain_logprobs
from tiny_models import VOCAB

import stemloop as sl
from stemloop.learner.learner import LocalLearner
from stemloop.serving import session_routes
from stemloop.serving.config import ServeConfig
from stemloop.serving.serve import open_server
from stemloop.sessions import transport

TOOLS = [{"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}]
DATA = [sl.Datum([5, 6, 7, 8, 9], [0, 0, 1, 0.5, 1]), sl.Datum([5, 6, 7, 3], [0, 0, 0, 2])]


@pytest.fixture
def server(start, tmp_path):
    def make(**options):
        client = start(train=True, checkpoints=tmp_path / "saved", **options)
        return str(client.base_url)

    return make


@pytest.fixture
def local(tiny, tmp_path):
    options = {"checkpoints": tmp_path / "saved", "backend": {"device": "cpu"}}
    return lambda **more: sl.session(tiny(), **options | more)


def step(session, loss="ppo"):
    groups = session.sample(["say a", [5, 6, 7]], 4, max_new_tokens=6)
    data = [sl.Datum.of(t.turns[0], i - 1.5) for group in groups for i, t in enumerate(group)]
    done = session.forward_backward(data, loss)
    norm = session.optim_step(1e-2)
    return [d.tokens for d in data], done.loss, norm, session.sync()


def gradient(session):
    return torch.cat([p.grad.flatten() for p in session._transport.worker.learner.trained.values()])


def test_a_server_gives_the_same_numbers_as_this_process(server, local):
    here, there = local(seed=3), sl.connect(server(), seed=3)
    for loss in ("ppo", "cispo", "importance_sampling", "cross_entropy"):
        assert step(here, loss) == step(there, loss)
    assert here.logprobs(DATA) == there.logprobs(DATA) != there.logprobs(DATA, reference=True)


@pytest.mark.parametrize("loss", ["cross_entropy", "importance_sampling", "ppo", "cispo", "custom"])
def test_each_loss_has_its_textbook_gradient(local, tmp_path, loss):
    session = local()
    step(session)
    model = AutoPeftModelForCausalLM.from_pretrained(
        session.export(tmp_path / "a"), is_trainable=True
    )
    seen, advantages = session.logprobs(DATA), [[1.0, -2.0, 0.5], [-1.0]]
    shifts = [[-0.5, 0.5, 0.1], [-0.5]]
    data = [
        replace(d, advantage=a, sampler_logprobs=[x + s for x, s in zip(own, shift, strict=True)])
        for d, a, own, shift in zip(DATA, advantages, seen, shifts, strict=True)
    ]
    total = 0
    for datum in data:
        logprobs, a = plain_logprobs(model.eval(), datum), torch.tensor(datum.advantage)
        ratio = (logprobs - torch.tensor(datum.sampler_logprobs)).exp()
        gain = {
            "cross_entropy": logprobs,
            "importance_sampling": ratio * a,
            "ppo": torch.min(ratio * a, ratio.clamp(0.8, 1.2) * a),
            "cispo": ratio.clamp(0.8, 1.2).detach() * a * logprobs,
            "custom": -(logprobs**2),
        }[loss]
        weights = [1.0 if loss == "custom" else w for w in datum.weights if w]
        total = total - (torch.tensor(weights) * gain).sum()
    total.backward()

    def squares(data, logprobs):
        return sum(x * x for own in logprobs for x in own), [
            [2 * x for x in own] for own in logprobs
        ]

    done = session.forward_backward(data, squares if loss == "custom" else loss)
    wanted = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    assert done.loss == pytest.approx(total.item(), rel=1e-4)
    assert torch.allclose(gradient(session), wanted, atol=1e-4 * wanted.abs().max())
    assert done.computed_tokens < done.flat_tokens


def test_a_batch_with_nothing_to_learn_is_no_error(server, local):
    def flat(data, logprobs):
        return 0.0, [[0.0] * len(row) for row in logprobs]

    for session in (local(), sl.connect(server())):
        assert session.logprobs([]) == session.sample([]) == []
        assert session.forward_backward([]).loss == session.forward_backward(DATA, flat).loss == 0
        assert session.optim_step(1e-2) == 0


def test_sessions_share_the_base_and_nothing_else(server, local):
    alone = local()
    wanted = [step(alone) for _ in range(3)]
    url = server()
    first, other = sl.connect(url), sl.connect(url, lora_rank=2, seed=1)
    for expected in wanted:
        other.forward_backward(DATA)
        assert step(first) == expected
        step(other)
    heads = [s._transport.worker.learner.policy.lm_head.weight for s in (alone, local(lora_rank=2))]
    assert heads[0] is heads[1]


def test_the_sampler_keeps_its_weights_until_sync(local):
    session = local()

    def reply():
        return session.sample([[5, 6]], seed=0, max_new_tokens=8)[0][0].turns[0]

    before = reply()
    session.forward_backward(DATA)
    session.optim_step(0.1)
    assert reply().tokens == before.tokens and session.sync() == 1
    after = reply()
    assert after.version == 1 and after.logprobs != before.logprobs
    assert session.logprobs([sl.Datum.of(after)])[0] == pytest.approx(after.logprobs, abs=1e-4)


def test_a_conversation_goes_on_from_the_sampled_tokens(server):
    session = sl.connect(server())
    task = sl.Task("t", [{"role": "user", "content": "hi"}], TOOLS)
    ((first,),) = session.sample([task], max_new_tokens=20)
    first.messages.append({"role": "user", "content": "and?"})
    ((second,),) = session.sample([first], max_new_tokens=2)
    opening = [*first.turns[0].prompt, *first.turns[0].tokens]
    assert second.turns[1].prompt[: len(opening)] == opening and second.start == 1
    chat = [*task.messages, {"role": "assistant", "content": "ok"}]
    (datum,) = session.encode(chat, TOOLS)
    assert datum.tokens[:-3] == first.turns[0].prompt and len(datum.targets) == 3


def test_saved_state_survives_a_restart(server):
    session = sl.connect(server(), lora_rank=4)
    step(session)
    session.save("one")
    later = sl.connect(server())
    later.load("one")
    for each in (session, later):
        each.forward_backward(DATA)
        each.optim_step(1e-2)
    assert later.logprobs(DATA) == session.logprobs(DATA) and later.sync() == 2
    with pytest.raises(sl.InputError, match="exists"):
        later.save("one")
    later.save("one", overwrite=True)


def test_a_request_whose_answer_is_lost_is_applied_once(server, local, monkeypatch):
    session, real, lost = sl.connect(server()), httpx2.Client.request, set()

    def lossy(client, method, url, **options):
        answer = real(client, method, url, **options)
        if url not in lost:
            lost.add(url)
            raise httpx2.ReadError("gone")
        return answer

    monkeypatch.setattr(transport, "RETRY", replace(transport.RETRY, first_wait=0))
    monkeypatch.setattr(httpx2.Client, "request", lossy)
    here = local()
    assert [step(session) for _ in range(2)] == [step(here) for _ in range(2)]
    stale = real(
        session._transport._client,
        "POST",
        f"{session._transport._url}/optim_step?number=3",
        json={"lr": 1},
    )
    assert stale.status_code == 409


def test_large_batches_go_in_parts(server, local):
    here, there, data = local(), sl.connect(server(max_body_bytes=2000)), DATA * 30
    whole, parts = here.forward_backward(data), there.forward_backward(data)
    assert parts.computed_tokens > whole.computed_tokens and parts.loss == pytest.approx(whole.loss)
    sampled = replace(DATA[0], advantage=1.0, sampler_logprobs=[-5.0] * 3)
    last = replace(sampled, sampler_logprobs=[-1e9] * 3)
    with pytest.raises(sl.InputError, match="not finite"):  # which undoes the earlier parts too
        there.forward_backward([sampled] * 60 + [last], "importance_sampling")
    assert there.optim_step(1) == pytest.approx(here.optim_step(1), rel=1e-4)


def test_idle_sessions_expire_and_make_room(server):
    url = server(max_sessions=1, session_idle=2)
    first = sl.connect(url)
    with pytest.raises(sl.InputError, match="1 sessions are open"):
        sl.connect(url)
    deadline = time.monotonic() + 30
    while True:
        try:
            second = sl.connect(url)
            break
        except sl.InputError:
            assert time.monotonic() < deadline, "the idle session did not expire"
            time.sleep(0.1)
    with pytest.raises(sl.InputError, match="no such session"):
        first.sync()
    second.close()
    sl.connect(url)


def advised(session):
    """The checkpoint that the server names to a session that has ended, if any."""
    with pytest.raises(sl.InputError, match="no such session") as caught:
        session.sync()
    return next(iter(re.findall(r"load\('(.+)'\)", str(caught.value))), None)


def test_an_idle_session_is_saved_and_goes_on_exactly(server, local, tmp_path, monkeypatch):
    made, real = [], session_routes.create_leases
    monkeypatch.setattr(
        session_routes, "create_leases", lambda *a: made.append(real(*a)) or made[0]
    )
    url, twin = server(), local()
    idle, saved, closed, untrained = (sl.connect(url) for _ in range(4))
    for session in (idle, saved, closed, twin):
        session.forward_backward(DATA)
        session.optim_step(1e-2)
    saved.save("mine")
    closed.close()

    def expire():
        for key, lease in list(made[0].open.items()):
            lease.last_used -= 1801
            made[0]._expire(key)

    with monkeypatch.context() as patch:
        patch.setattr(LocalLearner, "save", lambda *_: open("/no/such/folder/file"))  # noqa: SIM115
        expire()
    assert idle.sync() == 1  # it could not be saved, so it is still there
    expire()
    name = advised(idle)
    assert advised(saved) is advised(untrained) is None
    assert {path.name for path in (tmp_path / "saved").iterdir()} == {"mine", name}
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "saved").rglob("*"))
    assert (
        name in httpx2.put(idle._transport._url, json={}, trust_env=False).text
    )  # its id is used up
    (again := sl.connect(url)).load(name)
    for session in (again, twin):
        session.forward_backward(DATA)
        session.optim_step(1e-2)
    assert again.logprobs(DATA) == twin.logprobs(DATA) and again.sync() == 2


def test_a_server_that_stops_saves_its_sessions(server, tiny, tmp_path):
    options = {"model": tiny(), "train": True, "checkpoints": tmp_path / "saved"}
    with open_server(ServeConfig(**options, port=(port := free_port()), backend={"device": "cpu"})):
        step(session := sl.connect(f"http://127.0.0.1:{port}"))
        before = session.logprobs(DATA)
    (again := sl.connect(server(port=port))).load(advised(session))
    assert again.logprobs(DATA) == before


def test_bad_input_is_refused_and_changes_nothing(server, local, tmp_path):
    url = server(api_key="the-key", max_context=50)
    session, clean, good = sl.connect(url, api_key="the-key"), local(), DATA[0]
    for each in (session, clean):
        each.forward_backward(DATA)
    overflowing = replace(good, advantage=1.0, sampler_logprobs=[-1e9] * 3)
    faults = [
        (replace(good, tokens=[5, 6, 7, 8, VOCAB]), "not below"),
        (replace(good, tokens=[5, 6, 7, 8, -1]), "greater than or equal to 0"),
        (replace(good, weights=[0, 1]), "5 tokens have 2 weights"),
        (replace(good, weights=[0, 0, 0, 0, math.nan]), "finite"),
        (replace(good, sampler_logprobs=[0.0]), "1 values for 3"),
        (sl.Datum([5] * 51, [0] + [1] * 50), "exceed the context"),
    ]
    for datum, cause in faults:
        with pytest.raises(sl.InputError, match=rf"data\.1.*{cause}"):
            session.forward_backward([good, datum])
        # The server checks too, whatever the client.
        body = json.dumps({"data": [vars(good), vars(datum)]})
        answer = session._transport._client.post(
            f"{session._transport._url}/forward_backward",
            content=body,
            headers={"content-type": "application/json"},
        )
        assert answer.status_code == 400 and cause in answer.text
    for call, cause in [
        (lambda: session.forward_backward([overflowing], "importance_sampling"), "not finite"),
        (lambda: session.forward_backward(DATA, "ppo"), "needs sampler_logprobs"),
        (lambda: session.forward_backward(DATA, lambda *_: (0, [[1], [1]])), "1 derivatives"),
        (lambda: session.optim_step(math.nan), "lr"),
        (lambda: session.sample([[5]], max_new_tokens=50), "exceed the context"),
        (lambda: session.encode([{"role": "user", "content": b"hi"}]), "must be plain JSON"),
        (lambda: session.save("../up"), "can't name a checkpoint"),
        (lambda: session.load("/etc"), "can't name a checkpoint"),
        (lambda: session.load("none"), "no checkpoint named none"),
        (lambda: sl.connect(url, "Qwen/Qwen3-0.6B", api_key="the-key"), "was started with m"),
        (lambda: sl.connect(url), "API key is missing"),
    ]:
        with pytest.raises(sl.InputError, match=cause):
            call()
    assert session.optim_step(1e-2) == clean.optim_step(1e-2)
    assert session.logprobs(DATA) == clean.logprobs(DATA) and not (tmp_path / "up").exists()


def test_generate_is_checked_and_requests_for_ranks_have_no_route(server):
    session = sl.connect(server(max_context=50))
    params = {"max_new_tokens": 2, "temperature": 1, "stop": []}
    good = {"tokens": [5, 6], "params": params, "replies": [[7, 0]]}

    def post(route, **body):
        return session._transport._client.post(f"{session._transport._url}/{route}", json=body)

    for change, cause in [
        ({"tokens": [VOCAB]}, "not below"),
        ({"tokens": []}, "prompts.0.tokens"),
        ({"params": params | {"max_new_tokens": 49}}, "exceed the context"),
        ({"params": params | {"temperature": -1}}, "prompts.0.params.temperature"),
        ({"params": params | {"top_logprobs": 10**6}}, "prompts.0.params.top_logprobs"),
        ({"replies": [[i, 0] for i in range(16385)]}, "at most 16384 replies"),
        ({"extra": 1}, "prompts.0.extra: is not supported"),
    ]:
        answer = post("generate", prompts=[good | change])
        assert answer.status_code == 400 and cause in answer.text
    assert post("generate", prompts=[good], seconds=1e-9).status_code == 400
    assert len(post("generate", prompts=[good]).json()["turns"]["7"]["tokens"]) == 2
    assert {post(route).status_code for route in ("load_sampler", "save_folder")} == {404}


def test_a_damaged_or_foreign_checkpoint_changes_nothing(local, tiny, tmp_path):
    session, saved = local(), tmp_path / "saved"
    step(session)
    session.save("good")
    before = session.logprobs(DATA)
    for name, file in (("a", "adapter_model"), ("b", "optimizer")):
        path = shutil.copytree(saved / "good", saved / name) / f"{file}.safetensors"
        save_file(dict(list(load_file(path).items())[1:]), path)
        with pytest.raises(sl.InputError, match=r"lack|can't load"):
            session.load(name)
    with pytest.raises(sl.InputError, match="another base model"):
        sl.session(tiny(seed=1), checkpoints=saved).load("good")
    assert session.logprobs(DATA) == before


def test_both_kinds_of_session_take_the_adapters_scale_and_layers(local, server, tmp_path):
    asked = {"lora_alpha": 5, "lora_targets": ["q_proj"]}
    for name, session in {"here": local(**asked), "there": sl.connect(server(), **asked)}.items():
        session.export(folder := tmp_path / name)
        assert json.loads((folder / "adapter_config.json").read_text())["lora_alpha"] == 5
        names = load_file(folder / "adapter_model.safetensors")
        assert {name.split(".")[-3] for name in names} == {"q_proj"}


def test_the_client_never_imports_torch(server, start):
    program = (
        "import sys, stemloop as sl; s = sl.connect(sys.argv[1]); "
        "s.forward_backward([sl.Datum.of(s.sample(['a'], max_new_tokens=2)[0][0].turns[0])]); "
        "s.optim_step(1e-3); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, server()], check=True)
    with pytest.raises(sl.InputError, match="start it with --train"):
        sl.connect(str(start().base_url))


def test_a_server_with_a_newer_protocol_is_refused(server, monkeypatch):
    url = server()
    monkeypatch.setattr(transport, "PROTOCOL", 0)
    with pytest.raises(sl.InputError, match="newer Stemloop"):
        sl.connect(url)
