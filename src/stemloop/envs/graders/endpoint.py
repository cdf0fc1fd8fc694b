"""The requests that graders send: for a score, a label or embeddings."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, Literal, Self

from stemloop.chat.json_text import loads
from stemloop.chat.message_formats import as_text
from stemloop.envs.judge import JudgeClient, VerdictCache
from stemloop.errors import unknown
from stemloop.records import Json, split_reasoning
from stemloop.utils.files import hash_json
from stemloop.utils.retry import TransientError


@dataclass
class Endpoint:
    """Where a grader's models are served. It is `env_args.judge`, with `Judge`'s options."""

    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None  # in place of the ones that the file names
    embedding_model: str = "text-embedding-3-large"
    retries: int = 4
    timeout: float = 55
    concurrency: int = 16
    cache: str | Literal[False] | None = None
    request: Json = field(default_factory=dict)

    @classmethod
    def of(cls, given: Any) -> Self:
        if not isinstance(given, dict) or not isinstance(given.get("request", {}), dict):
            raise ValueError("judge and judge.request are maps, as in --env-arg judge.base_url=URL")
        for key in given.keys() - (known := [option.name for option in fields(cls)]):
            raise ValueError(unknown("option of the judge", key, known))
        return cls(**given)

    def check(self, needed_by: str) -> None:
        if not self.base_url:
            raise ValueError(
                f"{needed_by} needs a model's endpoint, and there is no default: pass --env-arg "
                "judge.base_url=https://HOST/v1, with any key in the variable JUDGE_API_KEY"
            )
        _ = self._client, self._cache  # these check the other options

    @cached_property
    def _client(self) -> JudgeClient:
        key = os.environ.get("JUDGE_API_KEY", "") if self.api_key is None else self.api_key
        limits = self.retries, self.timeout, self.concurrency
        return JudgeClient(str(self.base_url), key, *limits, required=self.request)

    @cached_property
    def _cache(self) -> VerdictCache:
        return VerdictCache(self.cache)

    async def score(self, request: Json, low: float, high: float) -> float:
        """Ask for a number, and clip it to the range."""
        result = {"type": "number", "description": f"The score, from {low:g} to {high:g}."}
        return min(max(await self._ask(request, result, _parse_score), low), high)

    async def label(self, request: Json, labels: Sequence[str]) -> str:
        result = {"type": "string", "enum": list(labels)}
        return labels[int(await self._ask(request, result, partial(_parse_label, labels)))]

    async def _ask(self, request: Json, result: Json, parse: Callable[[Any], float]) -> float:
        given = {"temperature": 0, "response_format": _verdict_format(result), **request}
        given |= self.request | ({"model": str(self.model)} if self.model else {})
        body = {key: value for key, value in given.items() if value is not None}
        key = hash_json([self._client.chat_address, body, result])
        if len(values := self._cache.get(key) or []) != 1:
            values = await self._client.request_scores(key, body, lambda t: [parse(_result(t))])
            self._cache.put(key, values)
        return values[0]

    async def cosine(self, text: str, reference: str) -> float:
        """The cosine similarity of two texts' embeddings."""
        if not text.strip() or not reference.strip():
            return 0.0  # an empty input is refused

        async def attempt() -> float:
            body = {"model": self.embedding_model, "input": [text, reference]}
            answer = await self._client.send("/embeddings", body, self.timeout / 2)
            try:
                a, b = (row["embedding"] for row in answer["data"])
                dot: float = sum(x * y for x, y in zip(a, b, strict=True))
                return dot / (math.hypot(*a) * math.hypot(*b))
            except (LookupError, TypeError, ValueError, ZeroDivisionError):
                raise TransientError("its reply is not two embeddings; check base_url") from None

        return await self._client.with_retries(attempt, self.timeout / 2)


def _verdict_format(result: Json) -> Json:
    """Graders' prompts refer to these fields by name. `steps` is first, so that it informs."""
    step = _object(description={"type": "string"}, conclusion={"type": "string"})
    schema = _object(steps={"type": "array", "items": step}, result=result)
    spec = {"name": "verdict", "strict": True, "schema": schema}
    return {"type": "json_schema", "json_schema": spec}


def _object(**properties: Json) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _result(reply: str) -> Any:
    """The whole reply must be the verdict, so that one quoted from the graded text is not taken."""
    text = split_reasoning(reply)[1].strip()
    text = fenced[1] if (fenced := re.fullmatch(r"(?s)```(?:json)?(.*)```", text)) else text
    try:
        value = loads(text)
    except ValueError:
        return text  # a bare label, from a server that ignores response_format
    return value.get("result") if isinstance(value, dict) else value


def _parse_score(result: Any) -> float:
    if type(result) not in (int, float) or not abs(result) < 1e300:
        raise ValueError('it is not a JSON object whose "result" is a number')
    return float(result)


def _parse_label(labels: Sequence[str], result: Any) -> int:
    if (label := as_text(result)) not in labels:
        raise ValueError(f'it is not a JSON object whose "result" is one of {json.dumps(labels)}')
    return labels.index(label)
