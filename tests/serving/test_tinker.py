import math
import random
import re
import sys
import threading
import time
from contextlib import ExitStack

import httpx2
import pytest
import tinker
import torch
from safetensors.torch import load_file
from tinker import AdamParams, ModelInput, SamplingParams
from tinker.proto.request_conv import forward_backward_request_to_proto
from tiny_models import EOS, VOCAB
from transformers import AutoModelForCausalLM

import stemloop as sl
from stemloop.serving.tinker import routes, sampler_pool, service, training

KEY, PROMPT = "tml-key", [5, 6, 7]
DATA = [sl.Datum([5, 6, 7, 8, 9], [0, 0, 1, 0.5, 1]), sl.Datum([5, 6, 7, 3], [0, 0, 0, 2])]
ADAM = AdamParams(learning_rate=1e-2, beta2=0.999, eps=1e-4)


@pytest.fixture
def connect(start, tmp_path, monkeypatch):
    """Starts a server, and gives the SDK's client for it."""
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    with ExitStack() as stack:

        def make(url=None, key=KEY, **options):
            options = {"train": True, "checkpoints": tmp_path / "saved", "api_key": KEY} | options
            url = url or str(start(**options).base_url).removesuffix("/v1/")
            monkeypatch.setenv("TINKER_BASE_URL", url)  # without it, the SDK calls its vendor
            client = stack.enter_context(tinker.ServiceClient(base_url=url, api_key=key))
            client.url = url
            return client

        yield make


@pytest.fixture
def services(monkeypatch):
    made, real = [], service.TinkerService.__init__
    monkeypatch.setattr(
        service.TinkerService, "__init__", lambda s, *a: made.append(s) or real(s, *a)
    )
    return made


@pytest.fixture
def local(tiny, tmp_path):
    options = {"checkpoints": tmp_path / "saved", "backend": {"device": "cpu"}}
    return sl.session(tiny(), lora_rank=4, seed=3, **options)


def trainer(client, **options):
    return client.create_lora_training_client("m", **{"rank": 4, "seed": 3} | options).result()


def shifted(datum, loss="cross_entropy"):
    def spread(values):
        own = dict(zip(datum.targets, values, strict=True))
        return [float(own.get(i, 0)) for i in range(1, len(datum.tokens))]

    inputs = {"weights": [float(w) for w in datum.weights[1:]]}
    if loss != "cross_entropy":
        advantages = spread([datum.advantage] * len(datum.targets))
        inputs = {"advantages": advantages, "logprobs": spread(datum.sampler_logprobs)}
    return given(list(datum.tokens[:-1]), target_tokens=list(datum.tokens[1:]), **inputs)


def given(tokens, **inputs):
    return tinker.Datum(ModelInput.from_ints(tokens), inputs)


BATCH = [shifted(datum) for datum in DATA]


def step(model, data=BATCH, loss="cross_entropy", config=None):
    done, stepped = model.forward_backward(data, loss, config), model.optim_step(ADAM)
    return done.result().metrics["loss:sum"], stepped.result().metrics["grad_norm"]


def local_step(session, data=DATA, loss="cross_entropy", **clips):
    done = session.forward_backward(data, loss, **clips)
    return done.loss, session.optim_step(1e-2, eps=1e-4, grad_clip=1e30)


def scores(model):
    found = model.forward(BATCH, "cross_entropy").result().loss_fn_outputs
    return [x for own in found for x in own["logprobs"].data]


def local_scores(session):
    whole = [sl.Datum(d.tokens, [0] + [1] * (len(d.tokens) - 1)) for d in DATA]
    return [x for own in session.logprobs(whole) for x in own]


def sample(sampler, n=1, prompt=PROMPT, **params):
    params = SamplingParams(**{"max_tokens": 6, "seed": 1} | params)
    return sampler.sample(ModelInput.from_ints(prompt), n, params).result().sequences


def prompt_scores(sampler):
    return sampler.compute_logprobs(ModelInput.from_ints(DATA[0].tokens)).result()


def close(wanted):
    return pytest.approx(wanted, rel=1e-4, abs=1e-4)


def post(client, route, **body):
    return httpx2.post(
        f"{client.url}/api/v1/{route}", headers={"x-api-key": KEY}, trust_env=False, **body
    )


def test_the_sdk_gets_the_numbers_of_a_session_in_this_process(connect, local):
    model = trainer(connect())
    assert model.get_tokenizer().eos_token_id == EOS and model.get_info().lora_rank == 4
    narrow = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.3}
    for seed, (loss, config, clips) in enumerate(
        [
            ("cross_entropy", None, {}),
            ("importance_sampling", None, {}),
            ("ppo", None, {}),
            ("ppo", narrow, {"clip_low": 0.1, "clip_high": 0.3}),
            ("cispo", None, {"clip_low": 1, "clip_high": 3}),
            ("cispo", narrow, {"clip_low": 0.1, "clip_high": 0.3}),
        ]
    ):
        shape = {"seed": seed, "temperature": 0.7, "top_k": 20, "top_p": 0.9}
        local.sync()
        here = [t.turns[0] for t in local.sample([PROMPT], 4, max_new_tokens=6, **shape)[0]]
        there = sample(model.save_weights_and_get_sampling_client().result(), 4, **shape)
        for ours, theirs in zip(here, there, strict=True):
            assert (theirs.tokens, theirs.stop_reason) == (ours.tokens, ours.finish)
            assert theirs.logprobs == close(ours.logprobs)
        # Sampled at another temperature, so the ratios are far from 1, and the clips bind.
        data = [sl.Datum.of(turn, i - 1.5) for i, turn in enumerate(here)]
        batch = [shifted(datum, loss) for datum in data]
        seen = model.forward(batch, loss, config).result().metrics["loss:sum"]
        wanted = local_step(local, data, loss, **clips)
        assert step(model, batch, loss, config) == close(wanted) and seen == close(wanted[0])
    assert scores(model) == close(local_scores(local))


def test_a_custom_loss_and_clipping_match_too(connect, local):
    def theirs(data, logprobs):
        return sum((own**2).sum() for own in logprobs), {}

    def ours(data, logprobs):
        return sum(x * x for own in logprobs for x in own), [[2 * x for x in o] for o in logprobs]

    model = trainer(connect())
    done = model.forward_backward_custom(BATCH, theirs).result()
    whole = [sl.Datum(d.tokens, [0] + [1] * (len(d.tokens) - 1)) for d in DATA]
    assert done.metrics["loss:sum"] == close(local.forward_backward(whole, ours).loss)
    model.optim_step(AdamParams(learning_rate=0.1, eps=1e-2, weight_decay=1, grad_clip_norm=0.5))
    local.optim_step(0.1, betas=(0.9, 0.95), eps=1e-2, weight_decay=1, grad_clip=0.5)
    assert scores(model) == close(local_scores(local))


@pytest.mark.parametrize("tree", [True, False])
def test_targets_need_not_be_the_next_inputs(connect, tiny, tree):
    client = connect(backend={"device": "cpu", "prefix_tree": tree})
    inputs, targets, weights = [5, 6, 7, 8], [0, 0, 8, 20], [0.0, -1.0, 1.0, 0.0]
    datum = given(inputs, target_tokens=targets, weights=weights)
    done = trainer(client).forward_backward([datum, *BATCH], "cross_entropy").result()
    logits = AutoModelForCausalLM.from_pretrained(tiny())(torch.tensor([inputs])).logits[0]
    wanted = logits.log_softmax(-1)[range(4), targets].tolist()
    assert done.loss_fn_outputs[0]["logprobs"].data == close(wanted)
    base = client.create_sampling_client(base_model="m").result()
    assert prompt_scores(base)[1:] == close(done.loss_fn_outputs[1]["logprobs"].data)


def test_stops_and_logprobs_of_the_base_model(connect, local):
    client = connect(max_context=40)
    base, prompt = client.create_sampling_client(base_model="m").result(), DATA[0].tokens
    (whole,) = sample(base, max_tokens=None, stop=[])
    assert (len(whole.tokens), whole.stop_reason) == (37, "length")
    decode = trainer(client).get_tokenizer().decode
    pairs = [decode(whole.tokens[i : i + 2]) for i in range(30)]
    at, text = next((i, p) for i, p in enumerate(pairs) if p.isascii() and len(p) == 2)
    for stop, length in (([whole.tokens[2]], 3), (text, at + 2), (["never", text], at + 2)):
        (cut,) = sample(base, max_tokens=37, stop=stop)
        assert (cut.tokens, cut.stop_reason) == (whole.tokens[:length], "stop")
    ended = [s.tokens for s in sample(base, 40, max_tokens=37) if s.stop_reason == "stop"]
    assert ended and all(tokens[-1] == EOS for tokens in ended)
    wanted = local_scores(local)[:4]
    assert prompt_scores(base)[0] is None and prompt_scores(base)[1:] == close(wanted)
    found = base.sample(
        ModelInput.from_ints(prompt),
        1,
        SamplingParams(max_tokens=2, temperature=0),
        include_prompt_logprobs=True,
        prompt_logprobs_last_n=2,
        topk_sample_logprobs=3,
    ).result()
    assert found.prompt_logprobs[:3] == [None] * 3 and found.prompt_logprobs[3:] == close(
        wanted[2:]
    )
    (greedy,) = found.sequences
    assert greedy.topk_logprobs_np.token_ids[:, 0].tolist() == greedy.tokens


def test_concurrent_requests_share_a_pass(connect, services):
    base = connect().create_sampling_client(base_model="m").result()
    engine, go, stem = services[0].engine, threading.Event(), list(range(10, 60))
    engine.call(go.wait)
    asked = [
        base.sample(ModelInput.from_ints([*stem, i]), 2, SamplingParams(max_tokens=1))
        for i in range(8)
    ]
    deadline = time.monotonic() + 60
    while services[0].samplers.queued < 16 and time.monotonic() < deadline:
        time.sleep(0.01)
    go.set()
    assert all(len(each.result().sequences) == 2 for each in asked)
    assert engine.call(lambda: engine.computed_tokens).result() == len(stem) + 8  # after the pass


def test_sampling_clients_keep_their_weights_in_bounded_room(connect, services, monkeypatch):
    monkeypatch.setattr(sampler_pool, "MAX_LOADED_SAMPLERS", 2)
    monkeypatch.setattr(service, "MAX_SAMPLING_CLIENTS", 4)
    model, kept, wanted = trainer(connect()), [], []
    for _ in range(5):
        kept.append(model.save_weights_and_get_sampling_client().result())
        wanted.append(scores(model)[:4])
        step(model)
    asked = [each.compute_logprobs(ModelInput.from_ints(DATA[0].tokens)) for each in kept[1:] * 2]
    for each, own in zip(asked, wanted[1:] * 2, strict=True):
        assert each.result()[1:] == close(own) != wanted[0]
    assert len(services[0].samplers.loaded) == 2
    with pytest.raises(tinker.NotFoundError, match="only the 4 that were used last"):
        sample(kept[0])
    moving = model.save_weights_and_get_sampling_client(kind="inflight").result()
    step(model)
    model.save_weights_and_get_sampling_client(kind="inflight").result()
    assert prompt_scores(moving)[1:] == close(scores(model)[:4])


def test_saved_state_survives_a_restart(connect, local, tmp_path):
    model = trainer(first := connect())
    step(model)
    state, named = model.save_state("one").result().path, model.save_weights_for_sampler("one")
    named, saved = named.result().path, scores(model)
    with pytest.raises(tinker.RequestFailedError, match="exists"):
        model.save_state("one").result()
    model.save_state("one", overwrite=True).result()
    step(model)
    wanted = scores(model)
    first.close("success").result()

    later = connect()
    whole = later.create_training_client_from_state_with_optimizer(state).result()
    bare = later.create_training_client_from_state(state).result()
    assert scores(whole) == scores(bare) == saved and bare.get_info().lora_rank == 4
    local.load(next((tmp_path / "saved").glob("*-weights-one")).name, optimizer=False)
    step(whole), step(bare), local_step(local)
    assert scores(whole) == wanted != close(scores(bare)) and scores(bare) == close(
        local_scores(local)
    )
    with pytest.raises(tinker.RequestFailedError, match="without its optimizer"):
        later.create_training_client_from_state_with_optimizer(named).result()

    sampler = later.create_sampling_client(named).result()
    rest = tinker.RestClient(base_url=later.url, api_key=KEY)
    assert rest.get_weights_info_by_tinker_path(named).result().lora_rank == 4
    rest.delete_checkpoint_from_tinker_path(named).result()
    (left,) = rest.list_checkpoints(model.model_id).result().checkpoints
    assert left.tinker_path == state and prompt_scores(sampler)[1:] == close(saved[:4])
    assert sampler.get_tokenizer().eos_token_id == EOS


def test_attention_and_mlp_can_be_trained_apart(connect, tmp_path):
    client = connect()
    for name, other in (("self_attn", "train_mlp"), ("mlp", "train_attn")):
        trainer(client, **{other: False}).save_state(name).result()
        (file,) = (tmp_path / "saved").glob(f"*-{name}/adapter_model.safetensors")
        assert {key.split(".")[5] for key in load_file(file)} == {name}
    with pytest.raises(tinker.RequestFailedError, match="unembedding is never adapted"):
        trainer(client, train_attn=False, train_mlp=False)


def test_a_split_batch_is_one_pass_and_fails_whole(connect, local):
    model = trainer(connect(max_body_bytes=2048))
    assert len(list(model._chunked_requests_generator(BATCH * 10))) == 5
    bad = given([5, 6], target_tokens=[6, VOCAB], weights=[1.0, 1.0])
    for data, place in (([bad, *BATCH * 10], 0), ([*BATCH * 10, bad], 20)):
        with pytest.raises(tinker.RequestFailedError, match=rf"data\.{place}\.target_tokens"):
            model.forward_backward(data, "cross_entropy").result()
    done = model.forward_backward(BATCH * 10, "cross_entropy").result()
    wanted = local.forward_backward(DATA * 10)
    assert done.metrics["computed_tokens:sum"] == wanted.computed_tokens == 4
    assert done.metrics["loss:sum"] == close(wanted.loss)
    assert [own["logprobs"].shape for own in done.loss_fn_outputs] == [[4], [3]] * 10
    assert model.optim_step(ADAM).result().metrics["grad_norm"] == close(local.optim_step(1))


def test_work_runs_in_order_and_once(connect, local, monkeypatch):
    monkeypatch.setattr(routes, "LONG_POLL_SECONDS", 0.05)
    client = connect()
    model_id = trainer(client).model_id

    def send(number):
        if number % 3 == 0:
            body = {"model_id": model_id, "seq_id": number, "adam_params": ADAM.model_dump()}
            return post(client, "optim_step", json=body).json()
        batch = tinker.types.ForwardBackwardInput(BATCH, "cross_entropy")
        request = tinker.types.ForwardBackwardRequest(batch, model_id, number)
        body = forward_backward_request_to_proto(request).SerializeToString()
        return post(client, "forward_backward", content=body).json()

    def result(promise):
        while (answer := post(client, "retrieve_future", json=promise)).status_code == 408:
            pass
        return answer.json()

    assert post(client, "retrieve_future", json=send(6)).status_code == 408
    for number in random.Random(0).sample([*range(1, 7)] * 2, 12):
        send(number)
    for number in (3, 6):
        assert result(send(number))["metrics"]["grad_norm"] == close(local_step(local, DATA * 2)[1])
    monkeypatch.setattr(service, "RESULT_TTL", -1)
    assert "expired" in result({"request_id": f"{model_id}:6"})["error"]
    monkeypatch.setattr(service, "RESULT_TTL", 600)
    assert result(send(6)) == {
        "error": "seq_id 6 is out of turn: the next is 7",
        "category": "user",
    }


def test_a_request_that_never_arrives_blocks_nothing(connect, local, monkeypatch):
    monkeypatch.setattr(training, "GAP_TIMEOUT", 0.2)
    model = trainer(connect(max_body_bytes=2048))
    with pytest.raises(tinker.APIStatusError, match="over 2,048 bytes"):
        model.forward_backward([shifted(sl.Datum([5] * 300, [0] * 300))], "cross_entropy").result()
    assert step(model) == close(local_step(local))


def test_bad_input_is_refused_and_changes_nothing(connect, tmp_path):
    client = connect(max_context=50)
    model, clean = trainer(client), trainer(client)
    base, run = client.create_sampling_client(base_model="m").result(), model.model_id
    for each in (model, clean):
        each.forward_backward(BATCH, "cross_entropy")

    def learn(tokens=(5, 6), loss="cross_entropy", config=None, **inputs):
        own = {"weights": [1.0] * len(tokens)} if loss == "cross_entropy" else {}
        datum = given(list(tokens), **{"target_tokens": [7] * len(tokens)} | own | inputs)
        return model.forward_backward([datum], loss, config)

    def draw(tokens=PROMPT, n=1, more=(), **params):
        return base.sample(ModelInput.from_ints(tokens), n, SamplingParams(**params), **dict(more))

    ratio = {"advantages": [1.0, 1.0], "logprobs": [-1e9, 0.0]}
    resume = client.create_training_client_from_state
    for future, cause in [
        (learn([5, VOCAB]), "not below"),
        (learn([5, -1]), "negative"),
        (learn(target_tokens=[6, -100]), "negative"),
        (learn(weights=[1.0]), "1 values for 2 tokens"),
        (learn(weights=[1.0, math.nan]), "finite"),
        (learn(target_tokens=[[6, 7], [7, 8]]), "flat"),
        (learn([5] * 51), "exceed the context"),
        (learn(loss="ppo"), "takes target_tokens, advantages, logprobs"),
        (learn(loss="importance_sampling", **ratio), "not finite"),
        (learn(loss="ppo", config={"clip_high_threshold": 0.2}, **ratio), "ratio itself"),
        (learn(loss="ppo", config={"clip_low": 0.2}, **ratio), "did you mean"),
        (learn(loss="dro"), "lacks the loss 'dro'"),
        (model.optim_step(AdamParams(learning_rate=-1)), "lr"),
        (model.optim_step(tinker.types.DimuonParams(learning_rate=1)), "only adamw"),
        (model.save_state("../up"), "can't name a checkpoint"),
        (model.save_weights_for_sampler("/up"), "can't name a checkpoint"),
        (model.save_weights_external("x"), "lacks save_weights_external"),
        (resume(f"tinker://{run}/weights/../../up"), "not a path"),
        (resume("tinker://../weights/up"), "not a path"),
        (resume(f"tinker://{run}/weights/none"), "no checkpoint"),
        (client.create_lora_training_client("Qwen/Qwen3-0.6B"), "was started with m"),
        (client.create_lora_training_client("m", rank=0), "lora_rank"),
        (draw([VOCAB]), "not below"),
        (draw([]), "empty"),
        (draw(n=0), "num_samples"),
        (draw(max_tokens=48), "exceed the context"),
        (draw(temperature=-1), "temperature"),
        (draw(more={"topk_prompt_logprobs": 2}), "lacks topk_prompt_logprobs"),
    ]:
        with pytest.raises(tinker.RequestFailedError, match=cause) as caught:
            future.result()
        assert caught.value.category == "user"
    rest = tinker.RestClient(base_url=client.url, api_key=KEY)
    for call, cause in [
        (lambda: client.create_sampling_client("tinker://../../x"), "not a path"),
        (lambda: client.create_sampling_client(base_model="other"), "was started with m"),
        (lambda: rest.delete_checkpoint("x", "weights/y"), "not a path"),
        (lambda: rest.list_training_runs(), "lacks this part"),
        (lambda: trainer(connect(client.url, "tml-wrong")), "API key is wrong"),
    ]:
        with pytest.raises(tinker.APIStatusError, match=cause):
            call().result()
    assert step(model) == step(clean) and scores(model) == scores(clean)
    assert not [*tmp_path.rglob("*up")]


def test_models_count_as_sessions_and_expire_without_heartbeats(connect, services):
    client = connect(max_sessions=1, session_idle=1.5)
    model = trainer(client)
    model.save_weights_and_get_sampling_client().result()
    (folder,) = [frozen.source.folder for frozen in services[0].samplers.loaded]
    with pytest.raises(tinker.RequestFailedError, match="1 sessions are open"):
        trainer(client)
    beat = {"session_id": model.model_id.partition(":")[0]}
    for _ in range(18):
        assert post(client, "session_heartbeat", json=beat).status_code == 200
        time.sleep(0.1)
    with pytest.raises(sl.InputError, match="1 sessions are open"):
        sl.connect(client.url, api_key=KEY)
    deadline = time.monotonic() + 60
    while services[0].sessions.open or services[0].clients.open or folder.exists():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    with pytest.raises(tinker.NotFoundError, match="no such session"):
        step(model)
    assert post(client, "session_heartbeat", json=beat).status_code == 410
    with connect(client.url) as other:
        trainer(other)
    sl.connect(client.url, api_key=KEY)


@pytest.mark.parametrize("first", ["clients", "sessions"])
def test_an_idle_clients_models_are_saved_and_go_on_exactly(connect, services, first):
    client = connect()
    model, saved, twin = trainer(client), trainer(client), trainer(other := connect(client.url))
    for each in (model, saved, twin):
        step(each)
    saved.save_state("mine").result()
    model.save_weights_for_sampler("no-optimizer").result()
    leases = getattr(services[0], first)  # either may expire first
    for key in [key for key in leases.open if key.startswith(model.model_id[:32])]:
        leases.open[key].last_used -= 1801
        leases._expire(key)
    with pytest.raises(tinker.NotFoundError, match="from_state_with_optimizer") as caught:
        step(model)
    (path,) = re.findall(r"tinker://[\w:/-]+", str(caught.value))
    again = other.create_training_client_from_state_with_optimizer(path).result()
    assert step(again) == step(twin) and scores(again) == scores(twin)


def test_a_server_that_cannot_serve_the_sdk_says_why(connect, monkeypatch):
    with pytest.raises(tinker.NotFoundError, match="with --train"):
        trainer(connect(train=False))
    monkeypatch.setitem(sys.modules, "tinker.proto.tinker_public_pb2", None)
    with pytest.raises(tinker.NotFoundError, match="pip install tinker"):
        trainer(client := connect())
    assert sl.connect(client.url, api_key=KEY).sync() == 0
