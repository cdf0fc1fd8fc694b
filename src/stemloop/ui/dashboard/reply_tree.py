"""A group's replies as a tree: what they say alike is one branch, until they part."""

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
    """`members` are positions in the group. A branch with no pieces is where they end."""

    pieces: list[Piece]
    members: list[int]
    reward: float | None
    children: list["Branch"] = field(default_factory=list)
    decisive: bool = False  # whether its fork is the one that explains most of the rewards

    @property
    def spans(self) -> list[Piece]:
        """The pieces, with the words of one stretch joined."""
        runs = groupby(self.pieces, lambda piece: piece[0])
        return [(kind, "".join(text for _, text in run).strip()) for kind, run in runs]


def pieces(trace: Trace) -> list[Piece]:
    """The model's part word by word. What others say is one piece, since it chose none of it."""
    found: list[Piece] = []
    for message in trace.messages[trace.start :]:
        if message["role"] != "assistant":
            kind = "result" if message["role"] == "tool" else "user"
            found.append((kind, message["content"] + " "))
            continue
        said = [("reasoning", str(message.get("reasoning_content") or ""))]
        said.append(("text", message["content"]))
        for call in (call["function"] for call in message.get("tool_calls") or []):
            said.append(("call", f" {call['name']}({to_json(call['arguments'])})"))
        found += [(kind, word) for kind, text in said for word in _WORD.findall(text)]
    return found


def tree(traces: Sequence[Trace]) -> Branch:
    """The better branch of a fork comes first."""
    rows = [pieces(trace) for trace in traces]
    forks: list[tuple[float, Branch]] = []

    def grow(members: list[int], at: int) -> Branch:
        low, high = min(rows[i][at:] for i in members), max(rows[i][at:] for i in members)
        shared = next((n for n, piece in enumerate(low) if piece != high[n]), len(low))
        branch = Branch(low[:shared], members, mean(traces[i].reward for i in members))
        if low != high:
            ways: dict[tuple[Piece, ...], list[int]] = {}
            for i in members:
                ways.setdefault(tuple(rows[i][at + shared : at + shared + 1]), []).append(i)
            children = [grow(way, at + shared) for way in ways.values()]
            branch.children = sorted(children, key=lambda b: (b.reward is None, -(b.reward or 0)))
            forks.append((explained(branch), branch))
        return branch

    def explained(fork: Branch) -> float:
        """The sum of squares between its branches."""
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
