"""Which turns of a conversation become tasks, and what each task knows."""

import re
from collections.abc import Iterator
from itertools import islice

from stemloop.chat.messages import strip_metadata
from stemloop.data.curate.chat import Chat
from stemloop.formats import originals
from stemloop.formats.scores import compact_name, is_user_rating
from stemloop.records import Json

LABEL_PREFIXES = (
    "expected_",
    "target_tool_name",
    "answer",
    "solution",
    "reference",
    "ground_truth",
)
CALL_LABELS = ("expected_calls", "target_tool_name", "target_arguments", "accepted_arguments")
# Fields that hold no right answer. Any other may, since a user's reward can read any field.
METADATA_FIELDS = re.compile(
    r"(user|session|conversation|thread|trace|request|response)id|user|session|model|usage"
    r"|(start|end)?time|timestamp|created(at)?|latency(ms)?|source|channel|locale|comment"
    r"|originalskey"
)
# Where a task's reference comes from, worst first.
ORIGINS = ("none", "unrated", "approval", "correction")


def find_labels(info: Json) -> Json:
    """The fields that hold a right answer, by the names that the built-in environments use."""
    if not info:
        return {}
    inner = info.get("metadata")
    fields = inner | info if isinstance(inner, dict) else info
    return {key: value for key, value in fields.items() if key.startswith(LABEL_PREFIXES)}


def replies_by_request(chat: Chat) -> Iterator[list[int]]:
    """The replies to each request: any steps that call tools, and then the answer."""
    run: list[int] = []
    for at in chat.replies:
        if run and any(m["role"] == "user" for m in chat.messages[run[-1] : at]):
            yield run
            run = []
        run.append(at)
    if run:
        yield run


def turn_infos(chat: Chat) -> dict[int, Json]:
    """Each reply's own labels and fields. An answer's also go to the step that opens its run."""
    if not any("info" in own for own in chat.turn_notes):
        return {}
    infos = {at: chat.labels(at) for at in chat.replies}
    for run in replies_by_request(chat):
        shared = {key: value for key, value in infos[run[-1]].items() if key not in CALL_LABELS}
        infos[run[0]] = shared | infos[run[0]]
    return infos


def is_episode(chat: Chat) -> bool:
    """Whether it is one attempt at a labelled task, so that a later turn alone has no label."""
    info = chat.info
    if chat.task_id or chat.graded_whole or chat.meta.get("info") or find_labels(info):
        return True
    if all(map(_is_metadata, info)):
        return False
    # Another field may be a label too, unless the row is plainly rated turn by turn.
    scores = [chat.notes(at).get("scores") for at in chat.replies]
    return all(own == scores[0] for own in scores)


def _is_metadata(name: str) -> bool:
    return bool(METADATA_FIELDS.fullmatch(compact_name(name))) or is_user_rating(name)


class ChatTasks:
    """The tasks of one conversation. Each is known by how many messages its prompt has.

    The main one, at `chat.cut`, has the conversation's id, labels and fields.
    """

    def __init__(self, chat: Chat, follow_ups: bool | None) -> None:
        self.chat, self.follow_ups = chat, follow_ups
        self.infos, self.whole = turn_infos(chat), chat.info
        self.is_episode = is_episode(chat)
        self.has_labels = any(map(find_labels, self.infos.values()))
        self.whole_labels = find_labels(self.whole)

    def why_not(self, at: int) -> str:
        """Why a turn is no task, or else nothing."""
        chat = self.chat
        if at == chat.cut:
            return ""
        if self.follow_ups is False:
            return "follow_up"
        if at > chat.intact:
            return "broken_history"
        if self.is_episode and not self.follow_ups and not self.has_own_label(at):
            return "episode"
        return ""

    def has_own_label(self, at: int) -> bool:
        return "correction" in self.chat.notes(at) or bool(find_labels(self.infos.get(at, {})))

    def labels(self, at: int) -> Json:
        return find_labels(self.given(at)) if self.whole_labels or self.has_labels else {}

    def given(self, at: int) -> Json:
        """The fields that came with the input."""
        whole = self.whole
        if at != self.chat.cut and whole:
            # With follow_ups on, the user says that the other fields hold for every turn.
            plain = (key for key in whole if not find_labels({key: whole[key]}))
            shared = (key for key in plain if key not in CALL_LABELS)
            whole = {key: whole[key] for key in shared if self.follow_ups or _is_metadata(key)}
        info = whole | self.infos.get(at, {})
        info.pop(originals.ORIGINALS_KEY, None)  # that of its task in `--data`
        return info

    def info(self, at: int, origin: str, trusted: bool) -> Json:
        """All of a task's fields. `trusted` makes the calls of its reference its label."""
        chat, info = self.chat, self.given(at)
        ours = self._request(at)
        reference = None
        if origin != "none":
            reference = strip_metadata(chat.notes(at).get("correction") or chat.messages[at])
            if "reference" not in info:
                ours |= {"reference": reference, "label_origin": origin}
        if "expected_calls" not in info and "target_tool_name" not in info:
            if reference and trusted and chat.tools:
                calls = reference.get("tool_calls", ())
                ours["expected_calls"] = [call["function"] for call in calls]
            elif self._has_calls(at) or (self.has_labels and not find_labels(info)):
                ours["unlabelled"] = True  # and the calls within its prompt are no labels
        if self._is_follow_up(at):
            ours["follow_up"] = True
        return info | {key: value for key, value in ours.items() if info.get(key) in (None, "")}

    def _has_calls(self, end: int) -> bool:
        return any("tool_calls" in message for message in islice(self.chat.messages, end))

    def _is_follow_up(self, at: int) -> bool:
        """Whether its history holds replies of the same episode."""
        chat = self.chat
        if at == chat.cut and (self.is_episode or self.follow_ups is False):  # it stands for all
            return False
        if at > chat.own:
            return True
        since = chat.stem if chat.is_correction else 0 if at < chat.own else at
        return any(chat.messages[i]["role"] == "assistant" for i in range(since, at))

    def _request(self, at: int) -> Json:
        """What shaped the logged call, and what it cost."""
        chat = self.chat
        # A conversation's usage and time are sums over its calls.
        whole = chat.meta if chat.replies == [at] else {"model": chat.meta.get("model")}
        known = {key: value for key, value in (whole | chat.notes(at)).items() if value is not None}
        if not known:
            return {}
        logged = {key: known[key] for key in ("model", "usage", "seconds") if key in known}
        shape: Json = {
            key: known[key] for key in ("response_format", "tool_choice") if key in known
        }
        return shape | {"logged": logged} if logged else shape
