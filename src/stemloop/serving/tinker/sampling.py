"""One sample request of the SDK: its checks, its replies and its protobuf response."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tinker.proto import tinker_public_pb2 as proto

from stemloop.errors import InputError
from stemloop.records import Datum, SamplingParams
from stemloop.sampler.sampling import Reply
from stemloop.serving.openai_responses import has_stop_string
from stemloop.serving.tinker.schemas import Sample
from stemloop.sessions import messages
from stemloop.sessions.shared_model import SharedModel
from stemloop.workers.messages import MAX_REPLIES
from stemloop.workers.validation import validate

UNSUPPORTED = ("topk_prompt_logprobs", "target_prompt_logprobs", "prompt_alt_tokens_k")
MAX_TOP_LOGPROBS, MAX_STOPS, MAX_STOP_CHARS = 20, 16, 256


class SampleJob:
    """A checked sample request. `is_abandoned` says whether its client has gone."""

    def __init__(
        self, shared: SharedModel, request: Sample, is_abandoned: Callable[[], bool]
    ) -> None:
        self.request, self._chat, self._is_abandoned = request, shared.chat, is_abandoned
        self.tokens = [token for chunk in request.prompt.chunks for token in chunk.tokens]
        _check(request, self.tokens)
        params = request.sampling_params
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self._stop_strings = [stop for stop in stops or [] if isinstance(stop, str)]
        lengths = [len(text) for text in self._stop_strings]
        if len(lengths) > MAX_STOPS or not all(0 < n <= MAX_STOP_CHARS for n in lengths):
            raise InputError(
                f"stop: up to {MAX_STOPS} strings, of 1 to {MAX_STOP_CHARS} characters"
            )
        room = shared.limits.context - len(self.tokens)
        max_tokens = max(room, 1) if params.max_tokens is None else params.max_tokens
        if max_tokens < 1:
            raise InputError("max_tokens: should be 1 or more")
        # compute_logprobs asks for one token, which is sampled but never fed to the model.
        new_tokens = 0 if request.prompt_logprobs and max_tokens == 1 else max_tokens
        shared.limits.check(self.tokens, "prompt", new_tokens)
        stop_ids = [stop for stop in stops or [] if isinstance(stop, int)]
        top_k = 0 if params.top_k == -1 else params.top_k
        settings: Any = params.temperature, params.top_p, top_k, stop_ids
        valid = validate(messages.Sample([], *settings))
        stop = frozenset() if stops == [] else shared.chat.stop.union(stop_ids)
        base = SamplingParams(max_tokens, valid.temperature, stop, top_p=valid.top_p, top_k=top_k)
        self._params = replace(base, keep_kv_cache=True, top_logprobs=request.topk_sample_logprobs)
        self.replies: list[Reply] = []
        self.prompt_logprobs: list[float] = []  # of `prompt_datum`, set by the pool

    @property
    def prompt_datum(self) -> Datum | None:
        """The prompt, with weight 1 on the tokens whose log-probs were requested."""
        count = self.request.prompt_logprobs_last_n or len(self.tokens) - 1
        if not (self.request.prompt_logprobs and count):
            return None
        return Datum(self.tokens, [0.0] * (len(self.tokens) - count) + [1.0] * count)

    def create_replies(self) -> list[Reply]:
        """The seeds are the same as in `Session.sample`."""
        seeds = random.Random(self.request.sampling_params.seed)
        streams = [random.Random(seeds.getrandbits(64)) for _ in range(self.request.num_samples)]
        self.replies = [Reply(self.tokens, rng, self._params, self._should_stop) for rng in streams]
        return self.replies

    def _should_stop(self, reply: Reply) -> bool:
        return self._is_abandoned() or has_stop_string(self._chat, reply.tokens, self._stop_strings)

    def to_protobuf(self) -> bytes:
        # They refer back to this object, and the cycle would keep their tokens in memory.
        replies, self.replies = self.replies, []
        response = proto.SampleResponse(sequences=map(_to_sequence, replies))
        if self.request.prompt_logprobs:
            unscored = [math.nan] * (len(self.tokens) - len(self.prompt_logprobs))
            response.prompt_logprobs = _to_bytes(unscored + self.prompt_logprobs, "<f4")
        return response.SerializeToString()


def _check(request: Sample, tokens: list[int]) -> None:
    for name in UNSUPPORTED:
        if getattr(request, name):
            raise InputError(f"this server lacks {name}")
    if any(chunk.type != "encoded_text" for chunk in request.prompt.chunks):
        raise InputError("prompt: only text can be given, not images or audio")
    if not tokens:
        raise InputError("prompt: is empty")
    for name, low, high in (
        ("num_samples", 1, MAX_REPLIES),
        ("topk_sample_logprobs", 0, MAX_TOP_LOGPROBS),
        ("prompt_logprobs_last_n", 1, len(tokens) - 1),
    ):
        if (value := getattr(request, name)) is not None and not low <= value <= high:
            raise InputError(f"{name}: should be from {low} to {high}")


def _to_sequence(reply: Reply) -> proto.SampledSequence:
    stopped = reply.outcome.result().finish == "stop"
    sequence = proto.SampledSequence(
        stop_reason=proto.STOP_REASON_STOP if stopped else proto.STOP_REASON_LENGTH,
        tokens=_to_bytes(reply.tokens, "<i4"),
        logprobs=_to_bytes(reply.logprobs, "<f4"),
    )
    if reply.top_logprobs:
        pairs, top = np.array(reply.top_logprobs), sequence.topk_sampled_logprobs
        top.length, top.k = pairs.shape[:2]
        top.token_ids = _to_bytes(pairs[..., 0], "<i4")
        top.logprobs = _to_bytes(pairs[..., 1], "<f4")
    return sequence


def _to_bytes(values: Any, dtype: str) -> bytes:
    return np.asarray(values).astype(dtype).tobytes()
