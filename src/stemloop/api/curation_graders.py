"""An environment and a judge, as filters for `curate`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from stemloop.config.curation import CurateConfig, JudgeConfig
from stemloop.data.curate.chats import Chat
from stemloop.data.curate.minhash import Mask
from stemloop.envs.base import Env
from stemloop.envs.judge import Judge
from stemloop.envs.loading import read_tasks
from stemloop.envs.rewards import Pair
from stemloop.envs.scorer import Scorer
from stemloop.errors import InputError
from stemloop.evals.replay import replayed
from stemloop.evals.saved import trace_of
from stemloop.evals.task_index import Index, asks_the_same
from stemloop.records import TRACE_FORMAT, Json, Task, Trace
from stemloop.store.originals import with_swaps
from stemloop.store.rows import Row

JUDGED_AT_ONCE = 256


class EnvGrader:
    """Grades chats by the labels of their task in `data`, or else by their own."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.env, self.data = scorer, scorer.env, scorer.config.data
        tasks = read_tasks(self.env, self.data) if self.data else []
        self.index = Index(tasks, [], self.data) if self.data else None
        self.by_request: dict[str, list[Task]] = {}
        for task in tasks:
            self.by_request.setdefault(_request(task.messages), []).append(task)
        self.labelled = 0
        self.failure: str | None = None

    def __call__(self, chats: Sequence[Chat]) -> None:
        graded: list[Chat] = []
        pairs: list[Pair] = []
        for chat in chats:
            try:
                task = self._task(chat) if chat.cut else None
            except (ValueError, InputError) as error:
                cause = str(error).removeprefix("this row: ")
                self.failure = self.failure or f"{chat.where}: {cause}"
                # Over any other fault, since this one also rules its task out.
                chat.reason, chat.detail = "no_label", cause
                continue
            self.labelled += task is not None
            if task and not chat.reason:
                graded.append(chat)
                task = with_swaps(task, chat.originals)
                pairs.append((task, self._trace(chat, task)))
        traces = replayed(self.scorer, pairs, [False] * len(pairs))
        scored = self.scorer.score([(p[0], t) for p, t in zip(pairs, traces, strict=True)])
        for chat, trace in zip(graded, scored, strict=True):
            feedback = {name: x for name, x in chat.scores.items() if name == "feedback"}
            chat.scores = chat.scores | trace.scores | feedback
            chat.reward, chat.passed = (
                (trace.reward, trace.passed) if trace.graded else (None, None)
            )
            if not trace.graded:
                chat.fail("ungraded", trace.meta["error"])

    def check(self) -> None:
        if self.failure and not self.labelled:
            raise InputError(
                f"no trace has the labels that the grader needs. {self.failure}. "
                "Put them in each trace's meta.info, or pass --data, the tasks that were answered"
            )

    def _task(self, chat: Chat) -> Task:
        prompt, name = chat.messages[: chat.cut], chat.id or chat.where
        if task := self._listed(chat, prompt):
            chat.meta["info"] = chat.info | task.info
            chat.cluster = chat.cluster or task.cluster
            return task
        fields = chat.info | {"id": name, "messages": prompt, "tools": chat.tools}
        # Without a label, toolcall would make tasks of the calls within the prompt.
        for task in self.env._tasks([Row(0, "this row", fields)]):
            if task.id == name:
                return task
        raise ValueError("it has no label" + (f", and no task in {self.data}" if self.data else ""))

    def _listed(self, chat: Chat, prompt: list[Json]) -> Task | None:
        """Production traces have ids of their own, so a task is also found by its request."""
        with suppress(ValueError):
            row = Row(0, chat.where, chat.info | {"id": chat.id, "task_id": chat.task_id})
            task = self.index.task_of(row) if self.index else None
            if task and asks_the_same(task, prompt):
                return task
        same = self.by_request.get(_request(prompt), [])
        return same[0] if len(same) == 1 else None

    def _trace(self, chat: Chat, task: Task) -> Trace:
        ours = {"trace_format": TRACE_FORMAT, "start": chat.cut, "meta": chat.meta}
        has_calls = any(message.get("tool_calls") for message in chat.messages[chat.cut :])
        # Any other row may have its calls written as text, which `trace_of` then reads.
        fields = {"messages": chat.messages} | (ours if chat.start or has_calls else {})
        return trace_of(Row(0, chat.where, fields), task, self.env._interactive)


def _request(messages: Sequence[Json]) -> str:
    return " ".join(w for m in messages if m["role"] == "user" for w in m["content"].split())


def judge_of(config: JudgeConfig) -> Judge | None:
    if not config.rubric:
        return None
    return Judge(**config.model_dump(exclude={"min_score"}))


def judged(
    judge: Judge, config: CurateConfig, chats: Iterable[Chat], wanted: Mask
) -> Iterator[tuple[int, float | str]]:
    """Each wanted chat's verdict, or why it has none."""
    todo = ((i, chat) for i, chat in enumerate(chats) if wanted[i])
    with Scorer(Env(rewards=[judge]), config) as scorer:
        while batch := list(islice(todo, JUDGED_AT_ONCE)):
            traces = scorer.score([_whole(i, chat) for i, chat in batch])
            for (i, _), trace in zip(batch, traces, strict=True):
                yield i, (trace.reward or 0.0) if trace.graded else trace.meta["error"]


def _whole(number: int, chat: Chat) -> Pair:
    """The judge sees every reply that SFT would learn."""
    start = chat.first_reply
    task = Task(str(number), chat.messages[:start], chat.tools, chat.info)
    return task, Trace(chat.messages, chat.tools, start=start)
