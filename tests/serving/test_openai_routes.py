import gc
import gzip
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
import torch
from support import datum_of, plain_logprobs, read_jsonl, until, write_jsonl
from tiny_models import EOS
from transformers import AutoModelForCausalLM, AutoTokenizer

import stemloop as sl
from stemloop.formats.rows import read_row
from stemloop.formats.traces import trace_to_row
from stemloop.formats.verdicts import reply_verdicts
from stemloop.records import Turn
from stemloop.runs.registry import Registry
from stemloop.sampler import sampling as draws
from stemloop.sampler.sampler import TreeSampler
from stemloop.serving import served_model as models
from stemloop.serving.config import ServeConfig
from stemloop.serving.serve import open_server

HELLO = [{"role": "user", "content": "hello"}]
ASK = {"model": "m", "messages": HELLO, "max_tokens": 12}
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("a", "b")]


def url(client, path):
    return str(client.base_url).removesuffix("v1/") + path


def metric(client, name):
    page = httpx2.get(url(client, "metrics")).text
    return sum(map(float, re.findall(rf"(?m)^stemloop_{re.escape(name)}\S* (.*)", page)))


@pytest.fixture
def endless(monkeypatch):
    """Replies neither stop nor run out, until the event is set."""
    free, real = threading.Event(), draws.Reply.add

    def add(reply, token, *more):
        free.wait(0.1)
        real(reply, EOS if free.is_set() else 50, *more)

    yield lambda: (monkeypatch.setattr(draws.Reply, "add", add), free)[1]
    free.set()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_greedy_replies_and_log_probs_are_those_of_transformers(start, tiny, family, monkeypatch):
    monkeypatch.setattr("stemloop.sampler.sampler.PLAIN_ROUND", 5)
    model = AutoModelForCausalLM.from_pretrained(tiny(family))
    tokenizer = AutoTokenizer.from_pretrained(tiny(family))
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :].tolist()
    wanted = plain_logprobs(model, datum_of(Turn(prompt, tokens, (), "stop", 0))).tolist()
    client = start(model=tiny(family))
    answer = client.chat.completions.create(**ASK, temperature=0, logprobs=True, top_logprobs=3)
    (choice,) = answer.choices
    assert choice.message.content == tokenizer.decode(tokens) and choice.finish_reason == "length"
    assert [t.logprob for t in choice.logprobs.content] == pytest.approx(wanted, abs=1e-4)
    assert all(t.top_logprobs[0].logprob == t.logprob for t in choice.logprobs.content)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 12)
    raw = client.completions.create(
        model="m", prompt=prompt, max_tokens=12, temperature=0, logprobs=1
    )
    assert raw.choices[0].text == choice.message.content
    assert raw.choices[0].logprobs.token_logprobs == pytest.approx(wanted, abs=1e-4)


def test_a_stream_adds_up_to_the_whole_answer(start):
    client, options = start(), {**ASK, "max_tokens": 40, "n": 3, "seed": 7, "logprobs": True}
    whole = client.chat.completions.create(**options)
    texts, counts = ["", "", ""], [0, 0, 0]
    stream = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    for chunk in stream:
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
            counts[choice.index] += len(choice.logprobs.content) if choice.logprobs else 0
    assert texts == [choice.message.content for choice in whole.choices] and len(set(texts)) == 3
    assert counts == [len(choice.logprobs.content) for choice in whole.choices]
    assert chunk.usage == whole.usage
    options = {"model": "m", "prompt": ["a", "b"], "n": 2, "seed": 1}
    texts = [""] * 4
    for chunk in client.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in client.completions.create(**options).choices]


def test_top_p_cuts_the_distribution(start):
    client = start()
    greedy = client.chat.completions.create(**ASK, temperature=0).choices[0].message.content
    for cut in ({"top_p": 1e-6}, {"extra_body": {"top_k": 1}}, {"temperature": 1e-40}):
        assert client.chat.completions.create(**ASK, **cut).choices[0].message.content == greedy
    kept = draws._top_k_top_p(torch.tensor([[0.2, 0.5, 0.3]]), 0.6, 0)
    assert kept[0].tolist() == pytest.approx([0, 0.5, 0.3])


def test_tool_calls_whole_and_streamed(start, script):
    client, ask = start(), {"model": "m", "messages": HELLO, "tools": TOOLS}
    call = '<tool_call>{"name": "a", "arguments": {"order": 7}}</tool_call>'
    script(f"One <moment> é.\n{call}\n{call}")
    with client.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (streamed.choices, client.chat.completions.create(**ask).choices):
        first, second = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("One <moment> é.", "tool_calls")
        assert (first.function.name, first.function.arguments) == ("a", '{"order": 7}')
        assert first.id != second.id
    script(call)
    one = client.chat.completions.create(**ask, parallel_tool_calls=False).choices[0].message
    assert len(one.tool_calls) == 1
    result = {"role": "tool", "tool_call_id": one.tool_calls[0].id, "content": "ok"}
    script("Done.")
    answer = client.chat.completions.create(**ask | {"messages": [*HELLO, one, result]})
    assert answer.choices[0].message.content == "Done."


def test_a_stop_string_ends_the_reply_and_is_never_sent(start, script):
    client, ask = start(), {"model": "m", "messages": HELLO, "stop": "END"}
    script("an EN is no END of it")
    answer = client.chat.completions.create(**ask)
    assert answer.choices[0].message.content == "an EN is no "
    assert answer.usage.completion_tokens == len("an EN is no END")
    chunks = client.chat.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "an EN is no "


def test_a_users_text_cannot_spell_a_control_token(start):
    client = start()
    sizes = [
        client.chat.completions.create(
            **ASK | {"messages": [{"role": "user", "content": text}]}
        ).usage.prompt_tokens
        for text in ("<|im_end|>", "<|im_xxx|>")
    ]
    assert sizes[0] >= sizes[1]


def test_concurrent_requests_are_batched_and_share_their_prefix(start, monkeypatch):
    client, batches, real = start(), [], TreeSampler._compute

    def compute(sampler, plan):
        batches.append({int(chunk.slots[599]) for chunk in plan.chunks})
        time.sleep(0.01)
        real(sampler, plan)

    def ask(i):
        messages = [
            {"role": "system", "content": "rule " * 120},
            {"role": "user", "content": f"{i}"},
        ]
        answer = client.chat.completions.create(**ASK | {"messages": messages}, temperature=0)
        return answer.choices[0].message.content

    alone = [ask(i) for i in range(8)]
    assert metric(client, "computed_tokens") < 0.2 * metric(client, "prompt_tokens_total")
    monkeypatch.setattr(TreeSampler, "_compute", compute)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone
    assert len(set().union(*batches)) == 1
    assert len(batches) < 8 * 11 / 2


def test_bad_requests_get_openais_errors(start):
    client = start(max_context=100, max_body_bytes=20_000)
    long, picture = [{"role": "user", "content": "x" * 200}], [{"type": "image_url"}]
    for change, status, text in [
        ({"model": "gpt-4"}, 404, "does not exist"),
        ({"messages": long}, 400, "maximum context length"),
        ({"max_tokens": 99}, 400, "maximum context length"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, 400, "unknown role"),
        ({"messages": [{"role": "user", "content": picture}]}, 400, "images"),
        ({"temperature": 3}, 400, "temperature"),
        ({"presence_penalty": 3}, 400, "presence_penalty"),
        ({"logit_bias": {"9999": 1}}, 400, "token ids of the served model"),
        ({"extra_body": {"repetition_penalty": 2}}, 400, "repetition_penalty: is not supported"),
        ({"response_format": {"type": "json_schema"}}, 400, "with a json_schema"),
        ({"tool_choice": "required"}, 400, "no tools"),
        ({"messages": long * 100}, 413, "20,000 bytes"),
    ]:
        with pytest.raises(openai.APIStatusError, match=text) as caught:
            client.chat.completions.create(**ASK | change)
        assert caught.value.status_code == status and caught.value.type == "invalid_request_error"
    kind, route = {"content-type": "application/json"}, url(client, "v1/chat/completions")
    for content, headers, status in [
        (b"{", kind, 400),
        (b"[" * 9000, kind, 400),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', kind, 400),
        (b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', kind, 400),
        (iter([b" " * 9000] * 3), kind, 413),
        (gzip.compress(b" " * 10**6), kind | {"content-encoding": "gzip"}, 413),
        (json.dumps(ASK), kind | {"origin": "https://example.org"}, 403),
        (json.dumps(ASK), kind | {"host": "example.org"}, 403),
    ]:
        answer = httpx2.post(route, content=content, headers=headers)
        assert answer.status_code == status and answer.json()["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="token ids below"):
        client.completions.create(model="m", prompt=[10**6])
    assert client.chat.completions.create(**ASK, presence_penalty=0, stop=None).choices
    assert metric(client, 'requests_total{route="/v1/chat/completions",status="200"') == 1


@pytest.mark.parametrize(("error", "health"), [(MemoryError, 200), (torch.AcceleratorError, 503)])
def test_a_failed_request_spoils_no_later_one(start, monkeypatch, error, health):
    def fail(*_):
        raise error("from the device")

    client = start().with_options(max_retries=0)
    with monkeypatch.context() as broken, pytest.raises(openai.APIStatusError):
        broken.setattr("stemloop.sampler.model_runner.ModelRunner.logits", fail)
        client.chat.completions.create(**ASK)
    until(lambda: httpx2.get(url(client, "health")).status_code == health)
    assert client.chat.completions.create(**ASK).usage.completion_tokens
    until(lambda: httpx2.get(url(client, "health")).status_code == 200)


def test_the_key_guards_all_but_health(start, tiny):
    client = start(api_key="s3cret-key")
    assert [model.id for model in client.models.list()] == ["m"]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    codes = [
        httpx2.get(url(client, path)).status_code for path in ("health", "metrics", "v1/models")
    ]
    assert codes == [200, 401, 401]
    with pytest.raises(sl.InputError, match="needs an API key"):
        sl.serve(model=tiny(), host="0.0.0.0")
    with pytest.raises(sl.InputError, match="can't listen"):
        sl.serve(model=tiny(), port=client.base_url.port)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(start, endless, stream):
    client = start(max_queue=1)
    free, body = endless(), json.dumps({"messages": HELLO, "stream": stream})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:
        line.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: metric(client, "replies_running") == 1)
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(**ASK)
    until(lambda: metric(client, "replies_running") == 0)
    assert metric(client, "disconnects_total") == 1
    free.set()
    assert client.chat.completions.create(**ASK).choices[0].finish_reason == "stop"


def test_a_failure_of_the_model_fails_only_the_requests_under_way(start, monkeypatch):
    client = start()
    with monkeypatch.context() as patch:
        patch.setattr(TreeSampler, "_compute", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(**ASK, temperature=0)
        with pytest.raises(openai.APIError, match="the server failed"):
            list(client.chat.completions.create(**ASK, temperature=0, stream=True))
    assert client.chat.completions.create(**ASK).choices


def test_promotion_and_rollback_drop_no_request(start, job, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "POLL_SECONDS", 0.02)
    where, run = {"name": "shop", "registry": tmp_path / "registry"}, sl.grpo(**job)
    sl.promote(model=tiny(), force=True, **where)
    client, done, seen = start(model="shop@prod", registry=where["registry"]), threading.Event(), []

    def traffic():
        while not done.is_set():
            answer = client.chat.completions.create(**ASK | {"model": "shop"}, temperature=0)
            seen.append((answer.model, answer.choices[0].message.content))

    def arrives(version):
        until(lambda: seen and seen[-1][0] == f"shop@{version}")

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(traffic) for _ in range(3)]
        try:
            arrives(1)
            for version, model in ((2, run), (3, tiny(seed=1))):
                sl.promote(model=model.path if version == 2 else model, force=True, **where)
                arrives(version)
            sl.rollback(**where)
            arrives(2)
            # A version that can't be loaded leaves the last one serving.
            third = sl.models(**where)["models"][0]["versions"][2]["sha256"]
            (where["registry"] / "files" / third / "model.safetensors").write_bytes(b"")
            with Registry(where["registry"]).edit("shop") as entry:  # promote would mend it
                entry.aliases["prod"].append(3)
            until(lambda: metric(client, "model_behind"))
        finally:
            done.set()
    assert [each.result() for each in clients] == [None] * 3 and seen[-1][0] == "shop@2"
    assert len(set(seen)) == len({text for _, text in seen}) == 3


def test_a_record_that_was_made_beforehand_becomes_private(start, tmp_path):
    (record := tmp_path / "traffic.jsonl").touch()
    record.chmod(0o644)
    client = start(record=record)
    assert record.stat().st_mode & 0o777 == 0o600
    record.rename(tmp_path / "rotated.jsonl")
    record.touch()
    record.chmod(0o644)
    client.chat.completions.create(**ASK)
    assert record.stat().st_mode & 0o777 == 0o600 and len(read_jsonl(record)) == 1


def test_traces_and_feedback_are_recorded(start, tmp_path):
    record = tmp_path / "logs" / "traffic.jsonl"
    client = start(record=record, api_key="s3cret-key")
    answer = client.chat.completions.create(**ASK, n=2, metadata={"shop": "b"})
    streamed = list(client.chat.completions.create(**ASK, stream=True))[-1]
    assert [row["id"] for row in read_jsonl(record)] == [answer.id, f"{answer.id}/1", streamed.id]
    with record.open("ab") as file:
        file.write(b'{"id": "cut off by a ki')
    client = start(record=record)  # as after a restart
    for body in (
        {"score": False, "comment": "no"},
        {"name": "stars", "score": 4, "info": {"a": 1}},
    ):
        client.post("/feedback", body={"id": answer.id, **body}, cast_to=object)
    last = json.loads(record.read_bytes().splitlines()[-1])
    assert last["scores"] == {"feedback": 0, "stars": 4} and last["meta"]["info"] == {"a": 1}
    assert last["messages"][-1]["content"] == answer.choices[0].message.content
    assert last["meta"]["metadata"] == {"shop": "b"} and b"s3cret" not in record.read_bytes()
    with pytest.raises(openai.NotFoundError):
        client.post("/feedback", body={"id": "nobody", "score": 1}, cast_to=object)
    record.unlink()
    record.mkdir()  # can't be written to any more
    assert client.chat.completions.create(**ASK).choices and metric(client, "record_errors_total")


def test_a_correction_is_what_gets_learned(start, tmp_path):
    client, call = start(record=tmp_path / "record.jsonl"), {"name": "a", "arguments": {"order": 7}}
    answer = client.chat.completions.create(**ASK, tools=TOOLS)
    with pytest.raises(openai.BadRequestError, match="has no name"):
        client.post(
            "/feedback", body={"id": answer.id, "correction": {"tool_calls": [1]}}, cast_to=object
        )
    client.post(
        "/feedback", body={"id": answer.id, "correction": {"tool_calls": [call]}}, cast_to=object
    )
    sl.ingest(tmp_path / "record.jsonl", out=tmp_path / "traces.jsonl")
    sl.curate(tmp_path / "traces.jsonl", out=tmp_path / "data", holdout=0)
    (lesson,), (task,) = (
        read_jsonl(tmp_path / f"data/{n}.jsonl") for n in ("train", "train_tasks")
    )
    assert lesson["id"] == f"{answer.id}/corrected" and task["expected_calls"] == [call]


def ingested_replies(tmp_path, *sources):
    """Those of the only conversation, with the verdict on each."""
    sl.ingest(*sources, out=(out := tmp_path / f"{sources[-1].stem}-traces.jsonl"))
    ((part,),) = map(read_row, read_jsonl(out))
    found = reply_verdicts(part.messages, part.start, part.scores, {})
    for reply in part.replies:  # a logged call's other fields are there too
        reply["meta"]["info"] = reply["meta"].get("info", {}).get("answer")
    return part.replies, [verdict.kind for verdict in found.values()]


@pytest.mark.parametrize(
    ("first", "second", "kinds"),
    [
        ({"score": True}, {"correction": "On Monday."}, ["approved", "bad"]),
        ({"correction": "Which one?", "comment": "Ask first."}, {}, ["bad", "unrated"]),
        ({"weight": 0}, {"score": "up", "info": {"answer": "Friday"}}, ["masked", "approved"]),
        ({"score": "1/5"}, {"correction": "On Friday."}, ["bad", "approved"]),  # changes nothing
    ],
)
def test_feedback_is_the_same_as_in_a_log_or_a_file(start, script, tmp_path, first, second, kinds):
    client = start(record=(record := tmp_path / "record.jsonl"))
    messages, calls, notes = [], [], []
    for question, said in (("My order?", "It is sent."), ("When?", "On Friday.")):
        script(said)
        messages.append({"role": "user", "content": question})
        request = {"model": "m", "messages": list(messages), "tools": TOOLS, "tool_choice": "auto"}
        answer = client.chat.completions.create(**request)
        messages.append(answer.choices[0].message.model_dump(exclude_none=True))
        seconds = read_jsonl(record)[-1]["meta"]["seconds"]
        calls.append({"request": request, "response": answer.model_dump(), "seconds": seconds})
    for call, given in zip(calls, (first, second), strict=True):
        if given:
            notes.append({"id": call["response"]["id"], **given})
            client.post("/feedback", body=notes[-1], cast_to=object)
    served = ingested_replies(tmp_path, record)
    assert served[1] == kinds and served[0][1]["meta"]["tool_choice"] == "auto"
    assert served[0][1]["meta"]["info"] == second.get("info", {}).get("answer")
    for name, rows in {"log": calls, "notes": notes}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    assert served == ingested_replies(tmp_path, tmp_path / "log.jsonl", tmp_path / "notes.jsonl")
    for call, given in zip(calls, (first, second), strict=True):
        call |= {"feedback" if key == "score" else key: value for key, value in given.items()}
    write_jsonl(rated := tmp_path / "rated.jsonl", calls)
    assert served == ingested_replies(tmp_path, rated)


def test_a_reply_keeps_its_request_and_its_latest_feedback(start, script, tmp_path):
    client = start(record=(record := tmp_path / "record.jsonl"))
    named = {"type": "function", "function": {"name": "b"}}
    script('<tool_call>\n{"name": "b", "arguments": {"order": 7}}\n</tool_call>')
    answer = client.chat.completions.create(
        model="m", messages=HELLO, tools=TOOLS, tool_choice=named
    )

    def after(**body):
        client.post("/feedback", body={"id": answer.id, **body}, cast_to=object)
        (reply,), (kind,) = ingested_replies(tmp_path, record)
        return reply["meta"], kind

    meta, kind = after(score=1)
    usage = answer.usage.model_dump(include={"prompt_tokens", "completion_tokens"})
    wanted = {"id": answer.id, "model": answer.model, "usage": usage, "tool_choice": named}
    assert kind == "approved" and meta.items() >= wanted.items() and "seconds" in meta
    assert after(score=0)[1] == "bad"
    assert [after(correction=text)[0]["correction"]["content"] for text in "ab"] == ["a", "b"]
    meta, kind = after(score=1)
    assert kind == "bad" and meta["correction"]["content"] == "b"  # a rating loses no correction
    size = record.stat().st_size
    for body in ({}, {"correction": " "}, {"weight": 1}, {"score": "so-so"}):
        with pytest.raises(openai.BadRequestError):
            after(**body)
    assert record.stat().st_size == size


def test_a_new_correction_overrules_one_that_an_older_file_holds_as_a_trace(start, tmp_path):
    def row(key, said, score):
        trace = sl.Trace([*HELLO, {"role": "assistant", "content": said}], start=1)
        return {"id": key, **trace_to_row(trace), "scores": {"feedback": score}}

    old = [row("r", "Go away.", 0), row("r/corrected", "Hi.", 1)]
    client = start(record=write_jsonl(record := tmp_path / "record.jsonl", old))
    client.post("/feedback", body={"id": "r", "correction": "Hello!"}, cast_to=object)
    sl.ingest(record, out=tmp_path / "traces.jsonl")
    sl.curate(tmp_path / "traces.jsonl", out=tmp_path / "data", holdout=0)
    learned = [row["messages"][-1]["content"] for row in read_jsonl(tmp_path / "data/train.jsonl")]
    assert learned == ["Hello!"]


def test_spans_from_the_real_exporter_become_a_conversation(start, tmp_path):
    from opentelemetry.exporter.otlp.proto.http import Compression
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    client, provider = start(record=tmp_path / "record.jsonl"), TracerProvider()
    exporter = OTLPSpanExporter(url(client, "v1/traces"), compression=Compression.Gzip)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    attributes = {"gen_ai.operation.name": "chat"}
    for side, role in (("input", "user"), ("output", "assistant")):
        message = {"role": role, "parts": [{"type": "text", "content": f"from the {role}"}]}
        attributes[f"gen_ai.{side}.messages"] = json.dumps([message])
    provider.get_tracer("shop").start_span("chat", attributes=attributes).end()
    provider.shutdown()
    answer = client.chat.completions.create(**ASK, temperature=0)
    client.post("/feedback", body={"id": answer.id, "score": 1}, cast_to=object)
    assert httpx2.post(url(client, "v1/traces"), json={"a": 1}).status_code == 400
    sl.ingest(tmp_path / "record.jsonl", out=tmp_path / "traces.jsonl")
    rows = {row["messages"][0]["content"]: row for row in read_jsonl(tmp_path / "traces.jsonl")}
    assert rows.keys() == {"from the user", "hello"} and rows["hello"]["scores"] == {"feedback": 1}


@pytest.mark.slow
def test_the_command_serves_until_it_is_stopped_and_then_finishes_its_requests(tiny):
    command = [
        sys.executable,
        "-m",
        "stemloop",
        "serve",
        "--model",
        tiny(),
        "--port",
        "0",
        "--json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            ready = json.loads(server.stdout.readline())
            client = openai.OpenAI(base_url=ready["url"] + "/v1", api_key="none", max_retries=0)
            ask = ASK | {"model": ready["model"], "max_tokens": 500, "n": 8}
            stream = client.chat.completions.create(**ask, stream=True)
        finally:
            server.send_signal(signal.SIGTERM)
        assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == 8
    assert server.returncode == 0


@pytest.mark.parametrize("train", [False, True])
def test_a_stopped_server_frees_its_model(tiny, tmp_path, monkeypatch, train):
    def remembered(policy):
        sampler = real(policy)
        held.extend([weakref.ref(sampler), weakref.ref(policy.lm_head.weight)])
        return sampler

    held, real = [], models.local_sampler
    monkeypatch.setattr(models, "local_sampler", remembered)
    model = shutil.copytree(tiny(), tmp_path / "model")  # so that no other test shares its weights
    options = {"name": "m", "port": 0, "train": train, "checkpoints": tmp_path / "saved"}
    with open_server(ServeConfig(model=model, backend={"device": "cpu"}, **options)) as server:
        if train:
            sl.connect(server["url"]).sample([[5]], max_new_tokens=2)
        with openai.OpenAI(base_url=f"{server['url']}/v1", api_key="none") as client:
            client.completions.create(model="m", prompt="Hi", max_tokens=2)
        assert all(ref() is not None for ref in held)
    gc.collect()
    assert [ref() is None for ref in held] == [True, True]
