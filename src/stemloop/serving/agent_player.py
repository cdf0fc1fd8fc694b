"""Episodes played by the user's own agent, which reaches the model over HTTP."""

import copy
import logging
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial

from stemloop.chat.template import ChatFormat
from stemloop.formats.originals import to_originals, to_surrogates
from stemloop.protocols import Sampler
from stemloop.records import Json, Task, Trace
from stemloop.rollout.episode import EpisodeError, crash_in, crashed, own_grade
from stemloop.rollout.model_player import Episodes, TokenLimits, derive_seed
from stemloop.rollout.scheduler import Call, Steps, Worker, unless_done
from stemloop.rollout.scorer import Scorer
from stemloop.rollout.stop_strings import Stopping
from stemloop.rollout.trace_assembly import trace_of
from stemloop.serving.agent_proxy import AgentRequest, Exchange, Line, Switchboard
from stemloop.serving.agent_requests import Calls
from stemloop.serving.openai_errors import Problem

log = logging.getLogger("stemloop")

OVERRULED = {"top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"}
OVERRULED |= {"repetition_penalty", "reasoning_effort", "verbosity"}
BLOCKING = 8  # calls in a row that held up the event loop, before the user is told
RECHECK = 0.1  # seconds


class AgentEpisodes(Episodes):
    def __init__(
        self,
        board: Switchboard,
        sampler: Sampler,
        chat: ChatFormat,
        scorer: Scorer,
        lengths: TokenLimits,
        seed: int,
    ) -> None:
        super().__init__(Stopping(sampler, chat), chat, scorer, lengths, seed)
        self.board = board
        self.unblocked = 0.0  # when a call last ended that had held up all async agents
        self._blocking = 0
        self._noted: set[str] = set()

    def _play(self, task: Task, group: str, index: int, temperature: float) -> Steps[Trace]:
        with self.board.line() as line:
            calls = Calls(self, task, derive_seed(self.seed, group, index), temperature, line.post)
            play = Play(self, line, calls)
            outcome = yield from play.run(task)
        trace = replace(trace_of(task, calls.delivered), group_id=group)
        try:
            trace.meta["score"] = _score(outcome, trace)
        except EpisodeError as crash:
            crash.args = (to_surrogates(str(crash), task),)
            # A client that gave up waiting for our sampler is no fault of the model's.
            gave_up = calls.abandoned and "Timeout" in type(outcome.exception()).__name__
            return crashed(
                trace, EpisodeError(str(crash)) if gave_up else crash, self.scorer.config
            )
        cut = any(turn.finish == "length" for turn in trace.turns)
        if stopped := play.limit or (cut and "tokens"):
            return replace(trace, status="truncated", meta=trace.meta | {"stopped": stopped})
        return trace

    def began(self, asked: AgentRequest, temperature: float) -> None:
        wishes = asked.model_dump(include=OVERRULED, exclude_defaults=True)
        if "temperature" in asked.model_fields_set and asked.temperature != temperature:
            wishes["temperature"] = asked.temperature
        if wishes:
            listed = ", ".join(f"{key}={value}" for key, value in wishes.items())
            note = "only the run's temperature and seed decide how replies are sampled"
            self._note("sampling", f"the agent asks for {listed}, but {note}")

    def ended(self, exchange: Exchange) -> None:
        if not exchange.blocking:
            self._blocking = 0
            return
        self.unblocked, self._blocking = time.monotonic(), self._blocking + 1
        if self._blocking >= BLOCKING:
            note = "the agent blocks the event loop while it waits, so episodes take turns"
            self._note("blocking", f"{note}; await an async client, or use plain def")

    def _note(self, kind: str, text: str) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            log.warning("%s", text)


class Play:
    """One run of the agent, within the limits. Its clock stands while it waits for the model."""

    def __init__(self, episodes: AgentEpisodes, line: Line, calls: Calls) -> None:
        self.episodes, self.line, self.calls = episodes, line, calls
        self.env, self.config = episodes.scorer.env, episodes.scorer.config
        self.limit: str | None = None  # the one that refused a call
        self._answered = time.monotonic()
        self._spent = 0.0
        self._spared = False

    def run(self, task: Task) -> Steps[Call]:
        assert self.env.external_agent is not None
        with closing(Worker(self.episodes.scorer.loop, self.config.tool_timeout)) as worker:
            outcome = worker.start(
                partial(
                    self.env.external_agent, copy.deepcopy(to_originals(task, task)), self.line.url
                )
            )
            outcome.add_done_callback(lambda _: self.line.post())
            try:
                while True:
                    arrived = self.line.take()  # before the check, or its end could be missed
                    if outcome.done():
                        return outcome
                    self._serve(arrived)
                    if self.calls.flights:
                        yield from self._wait(Future())
                    elif (left := worker.seconds - self._silence(time.monotonic())) > 0:
                        yield from self._wait(Call(), left)
                    elif self.episodes.board.blocked:
                        yield from self._wait(Call(), RECHECK)
                    else:
                        self._time_out(worker, outcome)
            finally:
                worker.expire(outcome)  # does nothing unless the episode is dropped

    def _time_out(self, worker: Worker, outcome: Call) -> None:
        """If an agent has held up the event loop, it is stopped, and all clocks start again."""
        if freed := worker.loop.unblock():
            self.episodes.unblocked = time.monotonic()
        if self._spared or not freed:  # only once, since that agent may catch its interruption
            worker.expire(outcome)
        self._spared = True

    def _wait(self, bell: Future[None], seconds: float | None = None) -> Steps[None]:
        self.line.wake(bell)
        if seconds is not None:
            unless_done(bell, seconds, self.line.post)
        try:
            yield bell
        finally:
            bell.cancel()

    def _silence(self, now: float) -> float:
        return max(now - max(self._answered, self.episodes.unblocked), 0.0)

    def _serve(self, arrived: list[Exchange]) -> None:
        for exchange in arrived:
            try:
                self._start(exchange)
            except Problem as problem:
                exchange.answer(problem.response())
        for exchange in self.calls.finish():
            self._answered = time.monotonic()
            self.episodes.ended(exchange)

    def _start(self, exchange: Exchange) -> None:
        spent = self._spent + (0 if self.calls.flights else self._silence(exchange.arrived))
        if self.calls.count >= (most := self.config.max_turns or self.env.max_turns):
            self.limit = "turns"
            raise Problem(400, f"this episode has used max_turns ({most})", "max_turns_exceeded")
        if spent > (self.config.episode_timeout or float("inf")):
            self.limit = "time"
            raise Problem(400, "this episode has used its episode_timeout", "episode_timeout")
        self.calls.start(exchange)
        self._spent = spent
        self.episodes.began(exchange.asked, self.calls.temperature)


def _score(outcome: Call, trace: Trace) -> Json:
    if error := outcome.exception():
        raise crash_in("the agent", error)
    if not trace.turns:
        raise EpisodeError("the agent: it got no reply from the model; give base_url to its client")
    try:
        return own_grade(outcome.result())
    except Exception as failure:
        raise crash_in("the agent", failure) from failure
