"""Oversized requests are refused before the work that they would cause."""

import gzip
import json
import tracemalloc

import httpx2
import pytest
from pydantic import TypeAdapter, ValidationError
from support import save_tiny
from transformers import PreTrainedTokenizerFast

from stemloop.chat.template import ChatFormat
from stemloop.serving import openai_requests as schemas
from stemloop.serving import recorder
from stemloop.serving.tinker.schemas import Sample
from stemloop.sessions import messages as session_messages
from stemloop.workers.messages import Generate, Logprobs

CONTEXT, SESSION = 32768, "/v1/sessions/" + "a" * 16
HI = {"role": "user", "content": "hi"}


@pytest.fixture
def http(start, tmp_path):
    model = save_tiny(tmp_path / "model", "llama", max_position_embeddings=CONTEXT)
    places = {"checkpoints": tmp_path / "saved", "record": tmp_path / "record.jsonl"}
    url = str(start(model=model, train=True, **places).base_url).removesuffix("/v1/")
    with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
        assert client.put(SESSION, json={}).is_success
        yield client


def counted(monkeypatch, owner, method):
    """The lengths of the first argument of each call."""
    sizes, real = [], getattr(owner, method)

    def call(self, given, *args, **options):
        sizes.append(len(given))
        return real(self, given, *args, **options)

    monkeypatch.setattr(owner, method, call)
    return sizes


def routes_with(messages, tools=()):
    asked = {"messages": messages, "tools": list(tools)}
    return [
        ("/v1/chat/completions", asked),
        (f"{SESSION}/sample", {"prompts": [asked | {"seeds": [0]}]}),
        (f"{SESSION}/encode", asked | {"messages": [*messages, HI | {"role": "assistant"}]}),
    ]


def test_little_of_a_hopeless_prompt_is_tokenised_or_rendered(http, monkeypatch):
    tokenised = counted(monkeypatch, PreTrainedTokenizerFast, "encode")
    text = "some words " * 180_000
    for path, body in [
        *routes_with([HI | {"content": text}]),
        ("/v1/completions", {"prompt": text}),
        (f"{SESSION}/encode", {"messages": [HI, {"role": "assistant", "content": text}]}),
    ]:
        tokenised.clear()
        answer = http.post(path, json=body)
        assert answer.status_code == 400 and f"length is {CONTEXT} tokens" in answer.text
        assert 0 < sum(tokenised) < 3 * CONTEXT
    rendered = counted(monkeypatch, ChatFormat, "text")
    calls = {"role": "assistant", "tool_calls": [{"name": "f"}] * 8193}
    for messages, tools in (([HI] * 8193, []), ([HI, calls], []), ([HI], [{"name": "f"}] * 1025)):
        for path, body in routes_with(messages, tools):
            answer = http.post(path, json=body)
            assert answer.status_code == 400 and "the limit" in answer.text
    assert not rendered


def test_a_prompt_of_long_tokens_that_fits_is_answered(start):
    turn = {"role": "assistant", "content": "<|im_start|>" * 900}  # 12 characters a token
    client = start(max_context=1000)
    answer = client.chat.completions.create(model="m", messages=[HI, turn, HI], max_tokens=1)
    assert 900 < answer.usage.prompt_tokens < 1000


def test_zipped_bodies_are_bounded_and_whole_on_every_route(http, monkeypatch, tmp_path):
    bomb, zipped = gzip.compress(bytes(2**26)), {"content-encoding": "gzip"}
    posts = ["/v1/chat/completions", "/v1/traces", "/v1/feedback", "/api/v1/forward_backward"]
    upload = f"{SESSION}/files/optimizer.safetensors"
    tracemalloc.start()
    try:
        for method, path in [*(("POST", path) for path in posts), ("PUT", upload)]:
            assert http.request(method, path, content=bomb, headers=zipped).status_code == 413
            assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    whole = gzip.compress(json.dumps(list(range(1000))).encode())
    assert http.put(upload, content=whole, headers=zipped).is_success
    for part in (whole[:500], whole + whole):
        assert "cut short" in http.put(upload, content=part, headers=zipped).text

    monkeypatch.setattr(recorder, "MAX_OTLP_OBJECTS", 100)
    protobuf = {"content-type": "application/x-protobuf"}
    assert http.post("/v1/traces", content=b"\n\0" * 101, headers=protobuf).status_code == 413
    assert http.post("/v1/traces", content=b"\xff" * 202, headers=protobuf).status_code == 400
    assert not (tmp_path / "record.jsonl").exists()
    schema_url = b"\n\xcb\x01\x1a\xc8\x01" + b"x" * 200
    assert http.post("/v1/traces", content=schema_url, headers=protobuf).status_code == 200


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (schemas.ChatRequest, {"messages": [0] * 1000}),
        (schemas.ChatRequest, {"messages": [HI], "metadata": dict.fromkeys(map(str, range(1000)))}),
        (schemas.ChatRequest, dict.fromkeys(map(str, range(1000)), 0)),
        (schemas.CompletionRequest, {"prompt": [[-1] * 1000] * 10}),
        (session_messages.Sample, {"prompts": [{"tokens": [-1] * 1000, "seeds": [0]}]}),
        (Generate, {"prompts": [{}] * 1000}),
        (Logprobs, {"data": [{}] * 1000}),
        (Sample, {"prompt": {"chunks": [{"tokens": ["a"] * 1000}]}}),
    ],
)
def test_a_long_bad_list_costs_a_few_errors(kind, body):
    with pytest.raises(ValidationError) as caught:
        TypeAdapter(kind).validate_python(body)
    assert caught.value.error_count() < 5
