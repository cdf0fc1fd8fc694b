"""One sample request: its checks, its replies, and the protobuf that answers it."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from tinker.proto import tinker_public_pb2 as proto

from stemloop.errors import InputError
from stemloop.records import Datum, SamplingParams
from stemloop.sampler.sampler import PlainSampler
from stemloop.serving.engine import Generation
from stemloop.serving.tinker.schemas import Sample
from stemloop.sessions import protocol as wire
from stemloop.sessions.shared_model import SharedModel

LACKING = ("topk_prompt_logprobs", "target_prompt_logprobs", "prompt_alt_tokens_k")
MOST_RIVALS, MOST_STOPS, LONGEST_STOP = 20, 16, 256


class Replies:
    """`gone` says that nobody waits for them any more."""

    def __init__(self, host: SharedModel, asked: Sample, gone: Callable[[], bool]) -> None:
        self.asked, self._chat, self._gone = asked, host.chat, gone
        self.tokens = [token for chunk in asked.prompt.chunks for token in chunk.tokens]
        _check(asked, self.tokens)
        given = asked.sampling_params
        stops = [given.stop] if isinstance(given.stop, str) else given.stop
        self._texts = [stop for stop in stops or [] if isinstance(stop, str)]
        if len(self._texts) > MOST_STOPS or not all(
            0 < len(s) <= LONGEST_STOP for s in self._texts
        ):
            raise InputError(f"stop: up to {MOST_STOPS} strings, of 1 to {LONGEST_STOP} characters")
        room = host.limits.context - len(self.tokens)
        most = max(room, 1) if given.max_tokens is None else given.max_tokens
        if most < 1:
            raise InputError("max_tokens: should be 1 or more")
        # compute_logprobs asks for one token, which is drawn but never run.
        host.limits.check(self.tokens, "prompt", 0 if asked.prompt_logprobs and most == 1 else most)
        shape = wire.checked(
            wire.Sample,
            given.model_dump(include={"temperature", "top_p"})
            | {"prompts": [], "top_k": 0 if given.top_k == -1 else given.top_k}
            | {"stop": [stop for stop in stops or [] if isinstance(stop, int)]},
        )
        stop = frozenset() if stops == [] else host.chat.stop.union(shape.stop or [])
        self._params = SamplingParams(
            most,
            shape.temperature,
            stop,
            top_p=shape.top_p,
            top_k=shape.top_k,
            top_logprobs=asked.topk_sample_logprobs,
        )
        self.generations: list[Generation] = []
        self.scores: list[float] = []  # of `scored`

    @property
    def scored(self) -> Datum | None:
        """The part of the prompt whose log-probs are wanted."""
        count = self.asked.prompt_logprobs_last_n or len(self.tokens) - 1
        if not (self.asked.prompt_logprobs and count):
            return None
        return Datum(self.tokens, [0.0] * (len(self.tokens) - count) + [1.0] * count)

    def begin(self, sampler: PlainSampler) -> list[Generation]:
        """Seeded as in `Session.sample`."""
        seeds = random.Random(self.asked.sampling_params.seed)
        streams = [random.Random(seeds.getrandbits(64)) for _ in range(self.asked.num_samples)]
        self.generations = [
            Generation(sampler, self.tokens, rng, self._params, self._ends) for rng in streams
        ]
        return self.generations

    def _ends(self, reply: Generation) -> bool:
        if self._gone() or not self._texts:
            return self._gone()
        tail = self._chat.decode(reply.tokens[-4 * max(map(len, self._texts)) - 1 :])
        return any(text in tail for text in self._texts)

    def answer(self) -> bytes:
        # Let go of them: they point back here, and a cycle would keep their sampler loaded.
        generations, self.generations = self.generations, []
        response = proto.SampleResponse(sequences=map(_sequence, generations))
        if self.asked.prompt_logprobs:
            unscored = [math.nan] * (len(self.tokens) - len(self.scores))
            response.prompt_logprobs = _packed(unscored + self.scores, "<f4")
        return response.SerializeToString()


def _check(asked: Sample, tokens: list[int]) -> None:
    for name in LACKING:
        if getattr(asked, name):
            raise InputError(f"this server lacks {name}")
    if any(chunk.type != "encoded_text" for chunk in asked.prompt.chunks):
        raise InputError("prompt: only text can be given, not images or audio")
    if not tokens:
        raise InputError("prompt: is empty")
    for name, low, high in (
        ("num_samples", 1, wire.MAX_REPLIES),
        ("topk_sample_logprobs", 0, MOST_RIVALS),
        ("prompt_logprobs_last_n", 1, len(tokens) - 1),
    ):
        if (value := getattr(asked, name)) is not None and not low <= value <= high:
            raise InputError(f"{name}: should be from {low} to {high}")


def _sequence(reply: Generation) -> proto.SampledSequence:
    stopped = reply.finish.result() == "stop"
    sequence = proto.SampledSequence(
        stop_reason=proto.STOP_REASON_STOP if stopped else proto.STOP_REASON_LENGTH,
        tokens=_packed(reply.tokens, "<i4"),
        logprobs=_packed(reply.logprobs, "<f4"),
    )
    if reply.top_logprobs:
        pairs, top = np.array(reply.top_logprobs), sequence.topk_sampled_logprobs
        top.length, top.k = pairs.shape[:2]
        top.token_ids, top.logprobs = _packed(pairs[..., 0], "<i4"), _packed(pairs[..., 1], "<f4")
    return sequence


def _packed(values: Any, dtype: str) -> bytes:
    return np.asarray(values).astype(dtype).tobytes()
