"""The few numbers that memory keeps of each row and each turn. The rest waits on disk."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stemloop.chat.json_text import loads
from stemloop.data.curate.chat import Chat
from stemloop.data.curate.minhash import NUM_HASHES, Ints, Signatures
from stemloop.data.curate.spool import Spool, unpack_chats

Table = NDArray[Any]

UNREADABLE = ("unreadable", "too_large")
BROKEN = ("error", "truncated", "no_prompt", "no_reply", "empty_reply", "refusal", "redaction")
SCHEMA_FAULTS = ("bad_call", "unknown_tool", "dangling_call", "orphan_result", "bad_format")
RATED = ("feedback", "score", "corrected", "weight", "unread_rating")
GRADED = ("grader", "no_label", "ungraded")
COPIES = ("duplicate", "near_duplicate")
OTHERS = ("bad_copy", "near_eval", "judge", "unrated", "diversity")
NO_TASK = ("follow_up", "broken_history", "episode", "too_long", "stock", "elsewhere")
# Tables hold a reason as its place in here, and 0 for none.
REASONS = ("", *UNREADABLE, *BROKEN, *SCHEMA_FAULTS, *RATED, *GRADED, *COPIES, *OTHERS, *NO_TASK)
CODES = {reason: code for code, reason in enumerate(REASONS)}

ROW_FEATURES = np.dtype(
    [
        ("fault", "u1"),  # why, by itself, it has nothing to learn
        ("host", "i4"),  # for a correction, how many rows back its conversation is, or 0
        ("name", "i8"),  # what its id is made from
        ("content", "i8"),  # equal for exact duplicates
        ("facts", "i8"),  # what near duplicates must agree in: turns, calls and figures
        ("id", "i8"),  # equal for versions of one row, or 0
        ("call", "i8"),  # the id of its last response or else its own, or 0
        ("family", "i8"),  # its cluster, or 0
        ("task", "i8"),  # its task_id, or 0
        ("session", "i8"),  # its meta.session, or 0
        ("ticket", "u8"),  # decides the side of a cluster that it founds
        ("named", "?"),  # whether its cluster's name may be written
        ("verdicts", "i4"),
        ("quality", "f4"),
        ("fields", "i4"),  # how many scores and labels of any name it has
        ("labelled", "?"),
        ("correction", "?"),
        ("overrules", "?"),  # it gives or withdraws a correction, so older versions are void
        ("asks", "?"),  # whether it has a request at all
    ]
)
# A reply, or the place of one after a last request. In the order of rows, then of messages.
TURN_FEATURES = np.dtype(
    [
        ("row", "i4"),
        ("at", "i4"),  # its place among the messages
        ("content", "i8"),  # equal for the same reply to the same history
        ("prompt", "i8"),  # equal for the same task
        ("facts", "i8"),  # what nearly equal tasks must agree in
        ("rejected", "u4"),  # a hash of the worse reply that it is paired with, or 0
        ("size", "u4"),  # roughly, and rather too many: the bytes of its task
        ("mask", "u1"),  # why it is not learned
        ("no_task", "u1"),  # why it is no task
        ("approved", "?"),
        ("stock", "?"),  # few-shot, or a stock opening: alone it is not worth a row
        ("main", "?"),  # its task has the conversation's id
        ("labelled", "?"),
        ("own_label", "?"),  # it has a label or a correction, not through its conversation
        ("corrected", "?"),
        ("shared", "?"),  # an earlier turn with no rating but that of its whole row
        ("withheld", "?"),  # marked as not to be learned, and not just as context
    ]
)


def has_reason(codes: Table, *reasons: str) -> NDArray[np.bool_]:
    wanted = np.zeros(len(REASONS), bool)
    wanted[[CODES[reason] for reason in reasons]] = True
    return wanted[codes]


def count_reasons(codes: Table) -> dict[str, int]:
    """By reason, the commonest first."""
    counts = dict(zip(REASONS[1:], np.bincount(codes).tolist()[1:], strict=False))
    return dict((+Counter(counts)).most_common())


class BatchFeatures(NamedTuple):
    """What a worker found in one batch. Its rows count from 0."""

    chats: bytes  # redacted
    rows: Table
    turns: Table
    signatures: Signatures  # (3, rows, HASHES): of openings, requests and replies
    names: list[bytes]  # for each row, the JSON of `RowNames`
    near_eval: dict[int, str]
    asks_again: dict[int, str]  # rows with a follow-up like one of an evaluation set
    turn_names: list[str]  # ids that a follow-up task might be given too
    redactions: Counter[str]


class RowNames(NamedTuple):
    place: str
    id: str
    cluster: str | None


class SignatureFile:
    """128 bytes for each row are too many to hold, and most are never compared."""

    def __init__(self, spool: Spool, starts: list[int]) -> None:
        self.spool, self._starts = spool, starts

    def of(self, rows: Ints) -> Signatures:
        found, order = np.empty((len(rows), NUM_HASHES), np.uint8), np.argsort(rows)
        edges = np.searchsorted(rows[order], self._starts)
        for batch in np.flatnonzero(np.diff(edges)).tolist():
            own = order[edges[batch] : edges[batch + 1]]
            stored = np.frombuffer(self.spool[batch], np.uint8).reshape(-1, NUM_HASHES)
            found[own] = stored[rows[own] - self._starts[batch]]
        return found


class FeatureStore:
    """`add` every batch in order, and only then look at `rows` and `turns`."""

    def __init__(self, new_spool: Callable[[], Spool]) -> None:
        self.starts = [0]  # the first row of each batch, and then the number of rows
        self.batches, self._names = new_spool(), new_spool()
        self.openings, self.requests, self.replies = (
            SignatureFile(new_spool(), self.starts) for _ in range(3)
        )
        self._rows, self._turns = bytearray(), bytearray()  # which grow without a copy
        self.near_eval: dict[int, str] = {}
        self.asks_again: dict[int, str] = {}
        self.turn_names: set[str] = set()
        self.redactions: Counter[str] = Counter()

    def add(self, batch: BatchFeatures) -> None:
        start = self.starts[-1]
        self.starts.append(start + len(batch.rows))
        batch.turns["row"] += start
        self._rows += batch.rows.tobytes()
        self._turns += batch.turns.tobytes()
        self.batches.append(batch.chats)
        self._names.extend(batch.names)
        files = self.openings, self.requests, self.replies
        for file, signatures in zip(files, batch.signatures, strict=True):
            file.spool.append(signatures.tobytes())
        self.near_eval |= {start + i: where for i, where in batch.near_eval.items()}
        self.asks_again |= {start + i: where for i, where in batch.asks_again.items()}
        self.turn_names.update(batch.turn_names)
        self.redactions.update(batch.redactions)

    @property
    def rows(self) -> Table:
        return np.frombuffer(self._rows, ROW_FEATURES)

    @property
    def turns(self) -> Table:
        return np.frombuffer(self._turns, TURN_FEATURES)

    def names(self, row: int) -> RowNames:
        return RowNames(*loads(self._names[row]))

    def chats(self) -> Iterator[Chat]:
        return (chat for batch in self.batches for chat in unpack_chats(batch))
