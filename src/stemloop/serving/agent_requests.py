"""One episode's requests, in the driver's thread: from each to its samples and its response."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from fastapi import Response

from stemloop.chat.conversation import AgentChatFormat
from stemloop.formats.originals import to_originals, to_surrogates
from stemloop.records import Json, Task, Turn
from stemloop.rollout.model_player import Episodes, derive_seed
from stemloop.rollout.stop_strings import UntilText
from stemloop.rollout.trace_assembly import Replied
from stemloop.serving.agent_proxy import MODEL, Exchange
from stemloop.serving.choices import Choice
from stemloop.serving.openai_errors import Answer, Problem
from stemloop.serving.openai_responses import Answers
from stemloop.serving.prompts import Prompt, chat_prompt


@dataclass(eq=False)
class Flight:
    exchange: Exchange
    prompt: Prompt
    replies: list[Future[Turn]]


class Calls:
    """`wake` is called, from any thread, when a reply has been sampled."""

    def __init__(
        self,
        episodes: Episodes,
        task: Task,
        seed: int,
        temperature: float,
        wake: Callable[[], None],
    ) -> None:
        self.episodes, self.seed, self.temperature, self.wake = episodes, seed, temperature, wake
        self.task = task
        self.chat = AgentChatFormat(episodes.chat)
        self.count = 0
        self.flights: list[Flight] = []
        self._last: Exchange | None = None
        self._draws: Counter[int] = Counter()
        self._answered: list[tuple[Exchange, Replied]] = []

    @property
    def delivered(self) -> list[Replied]:
        return [reply for exchange, reply in self._answered if exchange.delivered]

    @property
    def abandoned(self) -> bool:
        """Whether the agent's last call was not answered, because its client left first."""
        return self._last is not None and not self._last.delivered

    def start(self, exchange: Exchange) -> None:
        """Raises Problem if the request can't be served."""
        asked, lengths = exchange.asked, self.episodes.lengths
        if asked.top_logprobs:
            raise Problem(400, "top_logprobs is not offered to an agent", param="top_logprobs")
        # A limit that was written for a larger model is lowered, not refused.
        update: Json = {"max_tokens": None, "max_completion_tokens": None}
        update |= to_surrogates({"messages": asked.messages, "tools": asked.tools}, self.task)
        unlimited = asked.model_copy(update=update)
        prompt = chat_prompt(unlimited, self.chat, lengths.episode)
        wish = asked.max_completion_tokens or asked.max_tokens or lengths.reply
        room = min(wish, lengths.reply, prompt.params.max_new_tokens)
        params = UntilText(
            room, self.temperature, self.chat.stop, keep_kv_cache=True, texts=prompt.stops
        )
        # A call is known by its prompt, not its place: parallel calls arrive in any order.
        call, replies = derive_seed(self.seed, prompt.tokens), []
        for _ in range(asked.n):
            self._draws[call] += 1
            seed = derive_seed(call, self._draws[call])
            replies.append(self.episodes.sampler.submit(prompt.tokens, seed, params))
            replies[-1].add_done_callback(lambda _: self.wake())
        self.count, self._last = self.count + 1, exchange
        self.flights.append(Flight(exchange, prompt, replies))

    def finish(self) -> list[Exchange]:
        """Answer what has been sampled, drop what nobody waits for, and return both."""
        ended = []
        for flight in list(self.flights):
            if not flight.exchange.response.done():
                if not all(reply.done() for reply in flight.replies):
                    continue
                flight.exchange.answer(self._response(flight))
            self.flights.remove(flight)
            ended.append(flight.exchange)
        return ended

    def _response(self, flight: Flight) -> Response:
        asked, prompt, choices = flight.exchange.asked, flight.prompt, []
        given = prompt.tokens[: len(prompt.tokens) - len(prompt.forced)]
        for i, turn in enumerate(reply.result() for reply in flight.replies):
            choices.append(choice := Choice(i, self.chat, prompt, turn.tokens, turn.logprobs))
            choice.end(turn.finish)
            messages = [*prompt.messages, choice.message]
            self.chat.record_sampled(messages, prompt.tools, given, [*prompt.forced, *turn.tokens])
            self._answered.append((flight.exchange, Replied(messages, prompt.tools, turn)))
        answers = Answers(asked, asked.model or MODEL, choices)
        if not asked.stream:
            return Answer(to_originals(answers.whole(), self.task))
        news = [chunk for choice in choices for chunk in answers.news(choice)]
        body = b"".join([*answers.opening(), *news, *answers.closing()])
        return Response(to_originals(body.decode(), self.task), media_type="text/event-stream")
