"""Guesses at a reply's next tokens, so that one pass can check several. No guess changes a draw.

An agent's turns are mostly the same few calls, filled with words from the conversation.
"""

from collections.abc import Sequence

from stemloop.sampler.limits import MAX_DRAFT_TOKENS
from stemloop.sampler.sampling import Reply

CUE = 3  # tokens that a guess goes by
MOST_CUES = 200_000


class Drafts:
    """Tokens are held as characters, for the sake of `str.rfind`."""

    def __init__(self) -> None:
        self._usual: dict[str, str] = {}  # what has followed a cue in replies; "" once that varied

    def learn(self, reply: Reply) -> None:
        if len(self._usual) > MOST_CUES:
            self._usual.clear()
        text = _text([*reply.prompt[-CUE:], *reply.tokens])
        for at in range(CUE, len(text)):
            if self._usual.setdefault(cue := text[at - CUE : at], text[at]) != text[at]:
                self._usual[cue] = ""

    def for_rows(self, rows: Sequence[Sequence[Reply]], most: int) -> list[list[int]]:
        """Drafts of one length, for rows that must stay in step."""
        drafts: list[list[int]] = []
        for reply, *_ in rows:
            drafts.append(self._guess(reply, most) if most and reply.params.keep_kv_cache else [])
            most = len(drafts[-1])
        return [draft[:most] for draft in drafts]

    def _guess(self, reply: Reply, most: int) -> list[int]:
        known = _text([*reply.prompt, *reply.tokens])
        cue, draft = known[-CUE:], list[int]()
        while len(draft) < min(most, reply.params.max_new_tokens - len(reply.tokens) - 1):
            if not (then := self._usual.get(cue)):
                at = known.rfind(cue, 0, -1)
                then = known[at + len(cue)] if at >= 0 else ""
            if not then or ord(then) in reply.params.stop:
                break
            draft.append(ord(then))
            cue = cue[1:] + then
        return draft


def next_reach(reach: int, right: int) -> int:
    """The longest draft after one with so many tokens right. Free text soon gets short ones."""
    return min(reach + 2, MAX_DRAFT_TOKENS) if right else max(reach // 2, 1)


def _text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
