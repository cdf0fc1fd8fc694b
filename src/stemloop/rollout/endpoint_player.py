"""Episodes played by a model behind an OpenAI-compatible endpoint."""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from stemloop.errors import InputError, StemloopError
from stemloop.records import Json, Task, Trace
from stemloop.rollout.config import EndpointConfig
from stemloop.rollout.env_runner import EnvRunner
from stemloop.rollout.episode import CUT_OFF, AgentReply, EpisodeError, Limit
from stemloop.rollout.openai_messages import (
    parse_openai_message,
    to_openai_messages,
    withheld_reason,
)
from stemloop.rollout.request_fields import for_later_turns, how_to_leave_out, request_fields
from stemloop.rollout.rollouts import EpisodeSpec, derive_seed
from stemloop.rollout.scheduler import EpisodeContext
from stemloop.utils.openai_client import CHAT, Api, RequestError, first_choice
from stemloop.utils.retry import TransientError
from stemloop.utils.timeouts import EventLoop

log = logging.getLogger("stemloop")

MAX_FAILED_REQUESTS = 16  # in a row, before the job stops
TOO_LONG = re.compile(r"context[ _](length|window|size|holds)|prompt is too long", re.IGNORECASE)


class Completion(NamedTuple):
    body: Json
    seconds: float  # that the successful attempt took


class FieldsRefused(RequestError):
    """The endpoint refuses a request, but answers it without these fields of the task."""

    def __init__(self, names: tuple[str, ...], task: Task, error: RequestError) -> None:
        super().__init__(f"the {' and '.join(names)} of task {task.id} was refused by {error}")
        self.names = names


class EndpointPlayer:
    """Makes one chat request for each turn, so the limit on episodes also limits the requests."""

    def __init__(self, runner: EnvRunner, config: EndpointConfig) -> None:
        self.runner, self.config, self.api = runner, config, _connect(config)
        self.name = config.model_name or _only_model(self.api, config.request_timeout)
        self.max_new_tokens = config.max_new_tokens or runner.env.default_max_new_tokens
        self._limit_field = "max_tokens"
        self._has_answered = False
        self._failure_streak = 0
        self._accepted_fields: set[str] = set()
        self._refusals: list[FieldsRefused] = []

    async def play(self, spec: EpisodeSpec, context: EpisodeContext) -> Trace:
        task, completions = spec.task, list[Completion]()
        task_fields = request_fields(task, self.config.request)

        async def respond(trace: Trace) -> AgentReply | Limit:
            seed = derive_seed(self.config.seed, task.id, spec.sample, len(completions)) % 2**31
            fields = for_later_turns(task_fields) if completions else task_fields
            try:
                completions.append(await self._complete(trace.messages, task, seed, fields))
            except FieldsRefused as error:
                self._refusals.append(error)
                self.check_fields(MAX_FAILED_REQUESTS)
                raise EpisodeError(str(error)) from error
            except RequestError as error:
                if completions and error.status and TOO_LONG.search(str(error)):
                    return "tokens"  # the model filled the context itself, so it is scored
                self._record_failure(error)
                raise EpisodeError(str(error)) from error
            self.record_success(fields)
            choice = first_choice(completions[-1].body)
            if reason := withheld_reason(choice.get("finish_reason")):
                raise EpisodeError(reason)
            turn = CUT_OFF if choice.get("finish_reason") == "length" else None
            return AgentReply(parse_openai_message(choice["message"]), turn)

        trace = await self.runner.play(task, respond)
        meta = trace.meta | _costs(completions) | ({"request": task_fields} if task_fields else {})
        return replace(trace, turns=[], meta=meta)  # an endpoint gives no token ids

    def version(self) -> str | None:
        """The model that the name stands for now. Only a Stemloop server can tell."""
        with suppress(RequestError, TransientError, LookupError, TypeError):
            for card in _run_blocking(self.api.send("/models", None, 10))["data"]:
                if (card["id"], card["owned_by"]) == (self.name, "stemloop"):
                    return str(card["root"])[:200]
        return None

    def record_success(self, fields: Iterable[str]) -> None:
        """Note that the endpoint has answered a request with these fields, now or earlier."""
        self._has_answered, self._failure_streak = True, 0
        self._accepted_fields.update(fields)

    def check_fields(self, refusals: int = 1) -> None:
        """Raise if a field has been refused that many times, and never accepted.

        Silently leaving it out would weaken a baseline, and flatter the model compared with it.
        """
        for names, count in Counter(refusal.names for refusal in self._refusals).items():
            if count >= refusals and not self._accepted_fields.issuperset(names):
                first = next(refusal for refusal in self._refusals if refusal.names == names)
                raise InputError(f"{first}; {how_to_leave_out(*names)}")

    def _record_failure(self, error: RequestError) -> None:
        """Stop the job if every task would fail in the same way."""
        self._failure_streak += 1
        if error.status in (401, 403, 404) and not self._has_answered:
            raise InputError(str(error)) from error
        is_down = error.unreachable or not self._has_answered
        if error.status == 401 or (is_down and self._failure_streak >= MAX_FAILED_REQUESTS):
            raise StemloopError(f"{error}. Repeat the command to go on") from error

    async def _complete(
        self, messages: list[Json], task: Task, seed: int, fields: Json
    ) -> Completion:
        """Servers word a refusal in many ways, so find its cause by leaving fields out."""
        try:
            return await self._send(messages, task, seed, fields)
        except RequestError as error:
            if error.status not in (400, 422) or TOO_LONG.search(str(error)):
                raise
            for names in (c for n in range(len(fields)) for c in combinations(fields, n + 1)):
                rest = {name: value for name, value in fields.items() if name not in names}
                try:
                    await self._send(messages, task, seed, rest)
                except RequestError:
                    continue
                raise FieldsRefused(names, task, error) from error
            raise

    async def _send(self, messages: list[Json], task: Task, seed: int, fields: Json) -> Completion:
        config, field = self.config, self._limit_field
        body = {
            "model": self.name,
            "messages": to_openai_messages(messages),
            "tools": task.tools or None,
            "temperature": config.temperature,
            field: self.max_new_tokens,
            "seed": seed if config.temperature else None,
            "chat_template_kwargs": config.template_args or None,
            **fields,
        }
        body = {key: value for key, value in (body | config.request).items() if value is not None}

        async def attempt() -> Completion:
            start = time.perf_counter()
            first_choice(answer := await self.api.send(CHAT, body, config.request_timeout))
            return Completion(answer, time.perf_counter() - start)

        try:
            return await self.api.with_retries(attempt)
        except RequestError as error:
            # OpenAI's reasoning models know only the newer name, and many servers only the older.
            if field != "max_tokens" or not re.search("(?i)use .?max_completion_tok", str(error)):
                raise
        self._limit_field = "max_completion_tokens"
        return await self._send(messages, task, seed, fields)


def is_endpoint(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


def _connect(config: EndpointConfig) -> Api:
    try:
        url = urlsplit(config.model)
    except ValueError as error:
        raise InputError("--model is not an address such as http://localhost:8000/v1") from error
    query = [name for name, _ in parse_qsl(url.query)]
    if "@" in url.netloc or any(re.search("(?i)key|token|secret|sig|code", name) for name in query):
        raise InputError("the endpoint's URL is stored, so it must hold no key; use --api-key-env")
    for field in {"messages", "model", "tools", "stream", "n"} & config.request.keys():
        raise InputError(f"request.{field} can't be set: the evaluation decides it")
    is_openai = (url.scheme, url.netloc.lower()) == ("https", "api.openai.com")
    key = os.environ.get(config.api_key_env or "OPENAI_API_KEY", "")
    key = key if config.api_key_env or is_openai else ""
    if config.api_key_env and not key.strip():  # not quoted, in case it is the key itself
        raise InputError("--api-key-env must name an environment variable that is set")
    if config.max_prompt_tokens or config.max_episode_tokens:
        log.warning("max_prompt_tokens and max_episode_tokens don't apply to an endpoint")
    advice = "name the variable that holds its key with --api-key-env, and check the key"
    return Api("the endpoint", config.model, key, advice, config.retries)


def _only_model(api: Api, timeout: float) -> str:
    try:
        listed = _run_blocking(api.with_retries(lambda: api.send("/models", None, timeout)))
        names = sorted({str(entry["id"]) for entry in listed["data"]})
    except RequestError as error:
        raise InputError(f"{error}. If it can't list its models, pass --model-name") from error
    except (LookupError, TypeError):
        names = []
    if len(names) != 1:
        some = f" ({', '.join(names[:8])[:400]}{', ...' if names[8:] else ''})" if names else ""
        raise InputError(f"{api.host} lists {len(names)} models{some}; pass --model-name")
    return names[0]


def _run_blocking(request: Awaitable[Any]) -> Any:
    """Unlike `asyncio.run`, this works in a notebook."""
    with closing(EventLoop()) as loop:
        return loop.submit(request).result()


def _costs(completions: list[Completion]) -> Json:
    """For a trace's `meta`. A token count is left out unless every reply reported it."""
    if not completions:
        return {}
    usage = {}
    for name in ("prompt_tokens", "completion_tokens"):
        with suppress(LookupError, TypeError):
            counts = [completion.body["usage"][name] for completion in completions]
            if all(isinstance(count, int) for count in counts):
                usage[name] = sum(counts)
    costs = {"usage": usage, "seconds": round(sum(c.seconds for c in completions), 4)}
    model = completions[-1].body.get("model")
    return costs | ({"model": model[:200]} if isinstance(model, str) else {})
