"""Lossless n-gram speculative decoding: draft a reply's next tokens, and verify them in one pass.

It pays off because an agent mostly makes the same few calls, with words from the conversation.
"""

from collections.abc import Sequence

from stemloop.sampler.limits import MAX_DRAFT_TOKENS
from stemloop.sampler.sampling import Reply

NGRAM = 3  # a draft token is predicted from this many tokens
MAX_NGRAMS = 200_000


class NgramDrafter:
    """Drafts what followed the last n-gram in other replies, or earlier in the conversation.

    Tokens are stored as characters, so that `str.rfind` can do the search.
    """

    def __init__(self) -> None:
        self._usual: dict[str, str] = {}  # n-gram -> the next token, or "" if that has varied

    def learn(self, reply: Reply) -> None:
        if len(self._usual) > MAX_NGRAMS:
            self._usual.clear()
        text = _text([*reply.prompt[-NGRAM:], *reply.tokens])
        for at in range(NGRAM, len(text)):
            if self._usual.setdefault(cue := text[at - NGRAM : at], text[at]) != text[at]:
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
        cue, draft = known[-NGRAM:], list[int]()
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
    """The next limit on draft length, after `right` tokens were accepted. A miss halves it."""
    return min(reach + 2, MAX_DRAFT_TOKENS) if right else max(reach // 2, 1)


def _text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
