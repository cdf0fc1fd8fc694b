"""An environment and a judge, as filters for `curate`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from stemloop.chat.messages import strip_metadata
from stemloop.data.curate.chat import Chat
from stemloop.data.curate.config import CurateConfig, JudgeConfig
from stemloop.data.curate.minhash import Mask
from stemloop.data.curate.tasks import CALL_LABELS, is_episode, replies_by_request, turn_infos
from stemloop.envs.env import Env
from stemloop.envs.judge import Judge
from stemloop.envs.loading import read_tasks
from stemloop.envs.rewards import Pair
from stemloop.errors import InputError
from stemloop.evals.replay import replay_traces
from stemloop.evals.saved_replies import trace_of
from stemloop.evals.task_index import Index, asks_the_same
from stemloop.formats.originals import attach_swaps
from stemloop.formats.parsed_chat import message_meta
from stemloop.formats.readers import Row
from stemloop.records import TRACE_FORMAT, Json, Task, Trace
from stemloop.rollout.scorer import Scorer

JUDGE_BATCH_SIZE = 256


class EnvGrader:
    """Grades chats by the labels of their task in `data`, or else by their own."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.env, self.data = scorer, scorer.env, scorer.config.data
        tasks = read_tasks(self.env, self.data) if self.data else []
        self.index = Index(tasks, [], self.data) if self.data else None
        self.by_request: dict[str, list[Task]] = {}
        for task in tasks:
            self.by_request.setdefault(_user_text(task.messages), []).append(task)
        self.labelled = 0
        self.failure: str | None = None

    def __call__(self, chats: list[Chat]) -> list[Chat]:
        work = [(chat, *own) for chat in chats if chat.cut for own in self._attempts(chat)]
        pairs = [(task, self._trace(chat, replies, task)) for chat, replies, task in work]
        traces = replay_traces(self.scorer, pairs, [False] * len(pairs))
        scored = self.scorer.score([(p[0], t) for p, t in zip(pairs, traces, strict=True)])
        for (chat, replies, _), trace in zip(work, scored, strict=True):
            _record_grade(chat, replies, trace)
        return chats

    def _attempts(self, chat: Chat) -> Iterator[tuple[list[int], Task]]:
        """The replies that are graded together, each time with their task."""
        infos = turn_infos(chat)
        listed = self._listed(chat, chat.cut, chat.info | infos.get(chat.cut, {}))
        # An environment with tools or a class of its own plays a conversation as one episode.
        if self.env.is_interactive or listed or is_episode(chat) or not chat.replies:
            groups = [(chat.cut, chat.replies)]
            if self.env.is_interactive and (labels := _merge_labels(infos.values())):
                chat.meta["info"] = labels | chat.info
            chat.graded_whole = True
        else:
            groups = [(own[0], own) for own in _reply_groups(chat)]
        for cut, replies in groups:
            try:
                task = self._task(chat, cut, infos.get(cut, {}))
            except (ValueError, InputError) as error:
                self._unlabelled(chat, replies, str(error).removeprefix("this row: "))
                continue
            self.labelled += 1
            if not set(replies).isdisjoint(chat.learnable):
                yield replies, attach_swaps(task, chat.originals)

    def _unlabelled(self, chat: Chat, replies: list[int], cause: str) -> None:
        """Over any other fault, since this one also rules the task out."""
        self.failure = self.failure or f"{chat.where}: {cause}"
        for at in replies:
            chat.masks[at] = "no_label"
        if all(chat.masks[at] == "no_label" for at in chat.replies if not chat.is_stock(at)):
            chat.reason, chat.detail = "no_label", cause
        elif not chat.learnable:
            chat.fail("ungraded", cause)

    def check(self) -> None:
        if self.failure and not self.labelled:
            raise InputError(
                f"no trace has the labels that the grader needs. {self.failure}. "
                "Put them in each trace's meta.info, or pass --data, the tasks that were answered"
            )

    def _task(self, chat: Chat, cut: int, own: Json) -> Task:
        prompt, name, info = chat.messages[:cut], chat.id or chat.where, chat.info | own
        if task := self._listed(chat, cut, info):
            if chat.graded_whole:
                chat.meta["info"] = chat.info | task.info
            else:
                message_meta(chat.messages[cut])["info"] = own | task.info
            chat.cluster = chat.cluster or task.cluster
            return task
        fields = info | {
            "id": name,
            "messages": list(map(strip_metadata, prompt)),
            "tools": chat.tools,
        }
        # Without a label, toolcall would make tasks of the calls within the prompt.
        for task in self.env.tasks_from_rows([Row(0, "this row", fields)]):
            if task.id == name:
                return task
        raise ValueError("it has no label" + (f", and no task in {self.data}" if self.data else ""))

    def _listed(self, chat: Chat, cut: int, info: Json) -> Task | None:
        """Production traces have ids of their own, so a task is also found by its request."""
        if not self.index:
            return None
        prompt = chat.messages[:cut]
        with suppress(ValueError):
            row = Row(0, chat.where, info | {"id": chat.id, "task_id": chat.task_id})
            # A follow-up holds the words of the first request, but is not that task.
            task = self.index.task_of(row) if cut == chat.cut else None
            if task and asks_the_same(task, prompt):
                return task
        same = self.by_request.get(_user_text(prompt), [])
        return same[0] if len(same) == 1 else None

    def _trace(self, chat: Chat, replies: list[int], task: Task) -> Trace:
        cut = chat.cut if chat.graded_whole else replies[0]
        end = None if self.env.is_interactive else replies[-1] + 1
        messages = list(map(strip_metadata, chat.messages[:end]))
        ours = {"trace_format": TRACE_FORMAT, "start": min(cut, replies[-1]), "meta": chat.meta}
        has_calls = any(message.get("tool_calls") for message in messages[cut:])
        # Any other row may have its calls written as text, which `trace_of` then reads.
        fields = {"messages": messages} | (ours if chat.start or has_calls else {})
        return trace_of(Row(0, chat.where, fields), task, self.env.is_interactive)


def _reply_groups(chat: Chat) -> Iterator[list[int]]:
    """The replies to each request together, except that a step with labelled calls stands alone."""
    for run in replies_by_request(chat):
        if run := [at for at in run if not chat.is_stock(at)]:
            by_step = any(not chat.labels(at).keys().isdisjoint(CALL_LABELS) for at in run)
            yield from ([at] for at in run) if by_step else [run]


def _merge_labels(infos: Iterable[Json]) -> Json:
    return {key: value for info in infos for key, value in info.items()}


def _record_grade(chat: Chat, replies: list[int], trace: Trace) -> None:
    """A grade replaces any score of the same name, except a user's feedback."""
    scores = {name: value for name, value in trace.scores.items() if name != "feedback"}
    if not trace.graded:
        chat.mask(dict.fromkeys(replies, ("ungraded", trace.meta["error"])))
    if len(replies) == sum(not chat.is_stock(at) for at in chat.replies) or chat.graded_whole:
        chat.scores = trace.scores | chat.scores | scores
        chat.reward, chat.passed = (trace.reward, trace.passed) if trace.graded else (None, None)
        return
    chat.reward = chat.passed = None
    for at in replies if trace.graded else ():
        own = message_meta(chat.messages[at])
        own["scores"] = own.get("scores", {}) | scores | {"passed": float(trace.passed)}


def _user_text(messages: Sequence[Json]) -> str:
    return " ".join(w for m in messages if m["role"] == "user" for w in m["content"].split())


def make_judge(config: JudgeConfig) -> Judge | None:
    if not config.rubric:
        return None
    return Judge(**config.model_dump(exclude={"min_score"}))


def judge_rows(
    judge: Judge, config: CurateConfig, chats: Iterable[Chat], wanted: Mask
) -> Iterator[tuple[int, float | str]]:
    """Each wanted chat's verdict, or why it has none."""
    todo = ((i, chat) for i, chat in enumerate(chats) if wanted[i])
    with Scorer(Env(rewards=[judge]), config) as scorer:
        while batch := list(islice(todo, JUDGE_BATCH_SIZE)):
            traces = scorer.score([_judge_input(i, chat) for i, chat in batch])
            for (i, _), trace in zip(batch, traces, strict=True):
                yield i, (trace.reward or 0.0) if trace.graded else trace.meta["error"]


def _judge_input(number: int, chat: Chat) -> Pair:
    """The judge sees every reply that SFT would learn."""
    start, *_ = learned = [at for at in chat.replies if not chat.masks[at]]
    messages = list(map(strip_metadata, chat.messages[: learned[-1] + 1]))
    task = Task(
        str(number),
        messages[:start],
        chat.tools,
        chat.info | _merge_labels(map(chat.labels, learned)),
    )
    return task, Trace(messages, chat.tools, start=start)
