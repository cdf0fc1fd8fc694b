"""Answering an agent's requests with the local model, and assembling them into a trace."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Response

from stemloop.chat.conversation import AgentChatFormat
from stemloop.chat.messages import clean_messages, to_openai_message
from stemloop.chat.reasoning import reasoning_and_answer
from stemloop.formats.originals import to_originals, to_surrogates
from stemloop.records import Json, SamplingParams, Task, Trace, Turn
from stemloop.rollout.model_player import ModelPlayer
from stemloop.rollout.rollouts import EpisodeSpec, derive_seed
from stemloop.rollout.scheduler import EpisodeContext
from stemloop.serving.agent_proxy import MODEL, AgentCall
from stemloop.serving.openai_errors import ApiError, ApiResponse
from stemloop.serving.openai_requests import ChatRequest, Prompt, build_chat_prompt, reading
from stemloop.serving.openai_responses import Choice, MakeBuilder, ResponseBuilder
from stemloop.serving.responses_api.builder import translate
from stemloop.serving.responses_api.request import ResponsesRequest, responses_field_names
from stemloop.serving.responses_api.store import ItemStore


@dataclass(frozen=True)
class PreparedRequest:
    request: ChatRequest
    prompt: Prompt
    make_builder: MakeBuilder


class AgentCompletions:
    """The chat completions of one episode."""

    def __init__(self, model: ModelPlayer, spec: EpisodeSpec, context: EpisodeContext) -> None:
        self.spec, self.context, self.limits = spec, context, model.limits
        self.chat = AgentChatFormat(model.chat)
        self._seed = derive_seed(model.seed, spec.group, spec.index)
        self._sample_counts: Counter[int] = Counter()  # by prompt
        self._answered: list[tuple[AgentCall, AnsweredRequest]] = []
        self._store = ItemStore()
        self._written: dict[tuple[str, str], str] = {}  # by its reasoning and answer

    def prepare(self, request: ChatRequest | ResponsesRequest) -> PreparedRequest:
        """Raises ApiError if the request can't be served."""
        if isinstance(request, ChatRequest):
            return PreparedRequest(request, self._render(request), ResponseBuilder)
        with responses_field_names():
            chat_request, make_builder = translate(request, self._store)
            return PreparedRequest(chat_request, self._render(chat_request), make_builder)

    def _render(self, request: ChatRequest) -> Prompt:
        if request.top_logprobs:
            raise ApiError(400, "top_logprobs is not offered to an agent", param="top_logprobs")
        # A token limit that was written for a larger model is lowered later, not refused.
        update: Json = {"max_tokens": None, "max_completion_tokens": None, "logit_bias": {}}
        texts = {key: getattr(request, key) for key in ("messages", "tools", "response_format")}
        update |= to_surrogates(texts, self.spec.task)
        with reading("messages"):
            update["messages"] = list(map(self._as_written, clean_messages(update["messages"])))
        return build_chat_prompt(request.model_copy(update=update), self.chat, self.limits.episode)

    def _as_written(self, message: Json) -> Json:
        """A reply that comes back with its reasoning gets its tags and spacing back."""
        key = message.get("reasoning_content", "").strip(), message["content"].strip()
        if not key[0] or key not in self._written:
            return message
        rest = {name: value for name, value in message.items() if name != "reasoning_content"}
        return rest | {"content": self._written[key]}

    async def complete(self, call: AgentCall, prepared: PreparedRequest) -> Response:
        request, prompt = prepared.request, prepared.prompt
        requested = request.max_completion_tokens or request.max_tokens or self.limits.reply
        room = min(requested, self.limits.reply, prompt.params.max_new_tokens)
        params = SamplingParams(room, self.spec.temperature, self.chat.stop, keep_kv_cache=True)
        params = replace(params, grammar=prompt.params.grammar)
        # Seeds follow the prompt, not the order of the calls: parallel ones arrive in any order.
        key, samples = derive_seed(self._seed, prompt.tokens), []
        for _ in range(request.n):
            self._sample_counts[key] += 1
            seed = derive_seed(key, self._sample_counts[key])
            samples.append(self.context.sample(prompt.tokens, seed, params))
        turns = [self._cut_at_stop(turn, prompt) for turn in await asyncio.gather(*samples)]
        return self._respond(call, prepared, turns)

    def trace(self) -> Trace:
        """The episode so far, with only the replies that reached the agent."""
        delivered = [answer for call, answer in self._answered if call.delivered.is_set()]
        return assemble_trace(self.spec.task, delivered)

    def _cut_at_stop(self, turn: Turn, prompt: Prompt) -> Turn:
        """End the reply at a stop string, since the sampler knows only stop tokens.

        The token that completes the string was the model's choice to stop, so it is trained on.
        """

        def has_stop(length: int) -> bool:
            text = self.chat.decode(turn.tokens[:length])
            return any(stop in text for stop in prompt.stops)

        if not (prompt.stops and has_stop(len(turn.tokens))):
            return turn
        end = bisect_left(range(len(turn.tokens)), True, key=has_stop)
        tokens, logprobs, versions = turn.tokens[:end], turn.logprobs[:end], turn.versions[:end]
        return replace(turn, tokens=tokens, logprobs=logprobs, versions=versions, finish="stop")

    def _respond(self, call: AgentCall, prepared: PreparedRequest, turns: list[Turn]) -> Response:
        request, prompt, task, choices = prepared.request, prepared.prompt, self.spec.task, []
        for i, turn in enumerate(turns):
            choices.append(choice := Choice(i, self.chat, prompt, turn.tokens, turn.logprobs))
            choice.end(turn.finish)
            if reasoning := choice.message.get("reasoning_content"):
                answer = choice.message["content"].strip()
                self._written[reasoning, answer] = choice.written["content"]
            messages = [*prompt.messages, choice.written]
            self.chat.record_sampled(messages, prompt.tools, prompt.tokens, list(turn.tokens))
            self._answered.append((call, AnsweredRequest(messages, prompt.tools, turn)))
        answers = prepared.make_builder(request, request.model or MODEL, choices)
        if not request.stream:
            return ApiResponse(to_originals(answers.full_body(), task))
        chunks = (chunk for choice in choices for chunk in answers.new_chunks(choice))
        body = b"".join([*answers.first_chunks(), *chunks, *answers.last_chunks()])
        return Response(to_originals(body.decode(), task), media_type="text/event-stream")


@dataclass(frozen=True)
class AnsweredRequest:
    """A request's messages, with the reply at their end."""

    messages: list[Json]
    tools: list[Json]
    turn: Turn


def assemble_trace(task: Task, replies: Sequence[AnsweredRequest]) -> Trace:
    """Join the requests that continue one another into conversations.

    The trace's `messages` are the conversation with the last reply, and `meta.conversations` has
    the others. Its `turns` hold every reply.
    """
    chats: list[Trace] = []
    for reply in replies:
        start, prompt = len(reply.messages) - 1, _normalise(reply.messages[:-1])
        if earlier := [c for c in chats if _normalise(c.messages) == prompt[: len(c.messages)]]:
            start = min(chat.start for chat in earlier)
            longest = max(earlier, key=lambda chat: len(chat.messages))
            chats = [chat for chat in chats if chat is not longest]
        chats.append(Trace(reply.messages, reply.tools, start=start))
    *others, main = chats or [Trace(list(task.messages), task.tools, start=len(task.messages))]
    meta: Json = {"calls": len(replies)}
    if others:
        meta["conversations"] = [
            {
                "messages": [to_openai_message(m) for m in t.messages],
                "tools": t.tools,
                "start": t.start,
            }
            for t in others
        ]
    turns = [reply.turn for reply in replies]
    return replace(main, task_id=task.id, cluster=task.cluster, turns=turns, meta=meta)


def _normalise(messages: list[Json]) -> list[Any]:
    """Leave out what clients change as they copy a message: ids, names, reasoning and spaces."""
    return [
        (
            m["role"],
            reasoning_and_answer(m["content"])[1].strip(),
            [call["function"] for call in m.get("tool_calls", [])],
        )
        for m in messages
    ]
