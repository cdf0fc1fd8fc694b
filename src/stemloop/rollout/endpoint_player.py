"""Episodes played by a model behind an OpenAI-compatible endpoint."""

import logging
import os
import re
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from urllib.parse import parse_qsl, urlsplit

from stemloop.errors import InputError, StemloopError
from stemloop.records import Json, Task, Trace, Turn
from stemloop.rollout.config import EndpointConfig
from stemloop.rollout.episode import AgentReply, Episode, EpisodeError
from stemloop.rollout.model_player import derive_seed
from stemloop.rollout.openai_messages import (
    parse_openai_message,
    to_openai_messages,
    withheld_reason,
)
from stemloop.rollout.request_fields import for_later_turns, how_to_leave_out, request_fields
from stemloop.rollout.scheduler import Driver, Steps
from stemloop.rollout.scorer import Scorer
from stemloop.utils.openai_client import CHAT, Api, RequestError, first_choice
from stemloop.utils.retry import TransientError
from stemloop.utils.timeouts import EventLoop

log = logging.getLogger("stemloop")

PATIENCE = 16  # requests given up in a row
TOO_LONG = re.compile(r"context[ _](length|window|size|holds)|prompt is too long", re.IGNORECASE)


def is_endpoint(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


def connect(config: EndpointConfig) -> Api:
    try:
        url = urlsplit(config.model)
    except ValueError as error:
        raise InputError("--model is not an address such as http://localhost:8000/v1") from error
    named = [name for name, _ in parse_qsl(url.query)]
    if "@" in url.netloc or any(re.search("(?i)key|token|secret|sig|code", name) for name in named):
        raise InputError("the endpoint's URL is stored, so it must hold no key; use --api-key-env")
    for field in {"messages", "model", "tools", "stream", "n"} & config.request.keys():
        raise InputError(f"request.{field} can't be set: the evaluation decides it")
    theirs = (url.scheme, url.netloc.lower()) == ("https", "api.openai.com")
    key = os.environ.get(config.api_key_env or "OPENAI_API_KEY", "")
    key = key if config.api_key_env or theirs else ""
    if config.api_key_env and not key.strip():  # not quoted, in case it is the key itself
        raise InputError("--api-key-env must name an environment variable that is set")
    if config.max_prompt_tokens or config.max_episode_tokens:
        log.warning("max_prompt_tokens and max_episode_tokens don't apply to an endpoint")
    advice = "name the variable that holds its key with --api-key-env, and check the key"
    return Api("the endpoint", config.model, key, advice, config.retries)


def only_model(api: Api, seconds: float) -> str:
    loop = EventLoop()
    try:
        listed = loop.submit(api.with_retries(lambda: api.send("/models", None, seconds))).result()
        names = sorted({str(entry["id"]) for entry in listed["data"]})
    except RequestError as error:
        raise InputError(f"{error}. If it can't list its models, pass --model-name") from error
    except (LookupError, TypeError):
        names = []
    finally:
        loop.close()
    if len(names) != 1:
        some = f" ({', '.join(names[:8])[:400]}{', ...' if names[8:] else ''})" if names else ""
        raise InputError(f"{api.host} lists {len(names)} models{some}; pass --model-name")
    return names[0]


class FieldsRefused(RequestError):
    """The endpoint refuses a request that it answers without these fields of the task."""

    def __init__(self, names: tuple[str, ...], task: Task, error: RequestError) -> None:
        what = " and ".join(names)
        super().__init__(f"the {what} of task {task.id} was refused by {error}")
        self.names = names


class Remote:
    """An episode makes one request at a time, so the driver's room bounds the requests."""

    def __init__(self, api: Api, name: str, scorer: Scorer, config: EndpointConfig) -> None:
        self.api, self.name, self.scorer, self.config = api, name, scorer, config
        self.driver = Driver(min(config.concurrency, config.max_episodes))
        self.max_new_tokens = config.max_new_tokens or scorer.env.default_max_new_tokens
        self.worked = False  # whether it has ever answered
        self._loop = EventLoop()  # its own, which a user's async code can't hold up
        self._limit_field = "max_tokens"
        self._given_up = 0
        self.accepted: set[str] = set()  # the tasks' fields that it has answered with
        self._refusals: list[FieldsRefused] = []

    def start(self, task: Task, sample: int) -> Future[Trace]:
        return self.driver.start(self._play(task, sample))

    def version(self) -> str | None:
        """The model that its name stands for now, if the endpoint is ours and so can tell."""
        with suppress(RequestError, TransientError, LookupError, TypeError):
            for card in self._loop.submit(self.api.send("/models", None, 10)).result()["data"]:
                if (card["id"], card["owned_by"]) == (self.name, "stemloop"):
                    return str(card["root"])[:200]
        return None

    def check_fields(self, patience: int = 1) -> None:
        """Stop if a field has been refused that often, and never accepted.

        Leaving it out unasked would weaken a baseline, and so flatter the model compared with it.
        """
        for names, count in Counter(refusal.names for refusal in self._refusals).items():
            if count >= patience and not self.accepted.issuperset(names):
                first = next(refusal for refusal in self._refusals if refusal.names == names)
                raise InputError(f"{first}; {how_to_leave_out(*names)}")

    def close(self) -> None:
        self.driver.close()
        self._loop.close()

    def _play(self, task: Task, sample: int) -> Steps[Trace]:
        answers: list[tuple[Json, float]] = []
        fields = request_fields(task, self.config.request)

        def agent(trace: Trace) -> Steps[AgentReply | str]:
            seed = derive_seed(self.config.seed, task.id, sample, len(answers)) % 2**31
            own = for_later_turns(fields) if answers else fields
            yield (
                asked := self._loop.submit(
                    self._ask(to_openai_messages(trace.messages), task, seed, own)
                )
            )
            try:
                answers.append(asked.result())
            except FieldsRefused as error:
                self._refusals.append(error)
                self.check_fields(PATIENCE)
                raise EpisodeError(str(error)) from error
            except RequestError as error:
                if answers and error.status and TOO_LONG.search(str(error)):
                    return "tokens"  # the model's own doing, so it is scored, not masked
                self._check(error)
                raise EpisodeError(str(error)) from error
            self.worked, self._given_up = True, 0
            self.accepted |= own.keys()
            choice = first_choice(answers[-1][0])
            if why := withheld_reason(choice.get("finish_reason")):
                raise EpisodeError(why)
            cut = Turn((), (), (), "length", 0) if choice.get("finish_reason") == "length" else None
            return AgentReply(parse_openai_message(choice["message"]), cut)

        episode = Episode(self.scorer.env, task, self.config, self.scorer.loop)
        trace = yield from episode.play(agent)
        meta = trace.meta | _costs(answers) | ({"request": fields} if fields else {})
        return replace(trace, turns=[], meta=meta)  # it gives no token ids

    async def _ask(
        self, messages: list[Json], task: Task, seed: int, fields: Json
    ) -> tuple[Json, float]:
        """Servers word a refusal in many ways, so its cause is found by asking without a field."""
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

    async def _send(
        self, messages: list[Json], task: Task, seed: int, fields: Json
    ) -> tuple[Json, float]:
        """The answer, and the seconds that the successful try took."""
        config, field = self.config, self._limit_field
        body = {
            "model": self.name,
            "messages": messages,
            "tools": task.tools or None,
            "temperature": config.temperature,
            field: self.max_new_tokens,
            "seed": seed if config.temperature else None,
            "chat_template_kwargs": config.template_args or None,
            **fields,
        }
        body = {key: value for key, value in (body | config.request).items() if value is not None}

        async def attempt() -> tuple[Json, float]:
            began = time.perf_counter()
            first_choice(answer := await self.api.send(CHAT, body, config.request_timeout))
            return answer, time.perf_counter() - began

        try:
            return await self.api.with_retries(attempt)
        except RequestError as error:
            # OpenAI's reasoning models know only the newer name, and many servers only the older.
            if field != "max_tokens" or not re.search("(?i)use .?max_completion_tok", str(error)):
                raise
        self._limit_field = "max_completion_tokens"
        return await self._send(messages, task, seed, fields)

    def _check(self, error: RequestError) -> None:
        """One task's failure is masked. A failure that every task would meet stops the job."""
        self._given_up += 1
        if error.status in (401, 403, 404) and not self.worked:
            raise InputError(str(error)) from error
        hopeless = self._given_up >= PATIENCE and (error.unreachable or not self.worked)
        if hopeless or error.status == 401:
            raise StemloopError(f"{error}. Repeat the command to go on") from error


def _costs(answers: list[tuple[Json, float]]) -> Json:
    if not answers:
        return {}
    usages: list[Json] = [
        a["usage"] if isinstance(a.get("usage"), dict) else {} for a, _ in answers
    ]
    counts = {
        side: [u.get(side) for u in usages] for side in ("prompt_tokens", "completion_tokens")
    }
    known = {
        side: sum(filter(None, n))
        for side, n in counts.items()
        if all(isinstance(x, int) for x in n)
    }
    served = answers[-1][0].get("model")
    costs = {"usage": known, "seconds": round(sum(seconds for _, seconds in answers), 4)}
    return costs | ({"model": served[:200]} if isinstance(served, str) else {})
