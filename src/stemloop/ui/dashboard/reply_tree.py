"""A group's replies as a prefix tree of words, which shows where good and bad ones diverge."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from stemloop.records import Trace
from stemloop.rollout.metrics import mean
from stemloop.utils.files import to_json

Piece = tuple[str, str]  # a kind (text, reasoning, call, result or user), and its text
_WORD = re.compile(r"\s*(?:[\w$]+(?:[.-]\w+)*|\S)|\s+")


@dataclass
class Branch:
    """Words that the replies at the indices `members` share. No pieces means that they end."""

    pieces: list[Piece]
    members: list[int]
    reward: float | None
    children: list["Branch"] = field(default_factory=list)
    decisive: bool = False  # whether its fork explains the most variance in reward

    @property
    def spans(self) -> list[Piece]:
        """The pieces, with neighbours of the same kind joined."""
        runs = groupby(self.pieces, lambda piece: piece[0])
        return [(kind, "".join(text for _, text in run).strip()) for kind, run in runs]


def split_into_pieces(trace: Trace) -> list[Piece]:
    """Split the assistant's messages into words. Any other message is a single piece."""
    found: list[Piece] = []
    for message in trace.messages[trace.start :]:
        if message["role"] != "assistant":
            kind = "result" if message["role"] == "tool" else "user"
            found.append((kind, message["content"] + " "))
            continue
        parts = [("reasoning", str(message.get("reasoning_content") or ""))]
        parts.append(("text", message["content"]))
        for call in (call["function"] for call in message.get("tool_calls") or []):
            parts.append(("call", f" {call['name']}({to_json(call['arguments'])})"))
        found += [(kind, word) for kind, text in parts for word in _WORD.findall(text)]
    return found


def build_tree(traces: Sequence[Trace]) -> Branch:
    """Build the tree. Each fork's branches are sorted by mean reward, the best first."""
    rows = [split_into_pieces(trace) for trace in traces]
    forks: list[tuple[float, Branch]] = []

    def grow(members: list[int], at: int) -> Branch:
        low, high = min(rows[i][at:] for i in members), max(rows[i][at:] for i in members)
        shared = next((n for n, piece in enumerate(low) if piece != high[n]), len(low))
        branch = Branch(low[:shared], members, mean(traces[i].reward for i in members))
        if low != high:
            splits: dict[tuple[Piece, ...], list[int]] = {}
            for i in members:
                splits.setdefault(tuple(rows[i][at + shared : at + shared + 1]), []).append(i)
            children = [grow(each, at + shared) for each in splits.values()]
            branch.children = sorted(children, key=lambda b: (b.reward is None, -(b.reward or 0)))
            forks.append((explained_variance(branch), branch))
        return branch

    def explained_variance(fork: Branch) -> float:
        """The between-groups sum of squares of the rewards in a fork's branches."""
        return sum(
            (child.reward - (fork.reward or 0)) ** 2
            for child in fork.children
            for i in child.members
            if child.reward is not None and traces[i].reward is not None
        )

    root = grow(list(range(len(traces))), 0)
    gap, fork = max(forks, key=lambda pair: pair[0], default=(0, root))
    fork.decisive = gap > 1e-12
    return root
