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
        self._next_token: dict[str, str] = {}  # n-gram -> the next token, or "" if that has varied

    def learn(self, reply: Reply) -> None:
        if len(self._next_token) > MAX_NGRAMS:
            self._next_token.clear()
        text = _text([*reply.prompt[-NGRAM:], *reply.tokens])
        for at in range(NGRAM, len(text)):
            if self._next_token.setdefault(ngram := text[at - NGRAM : at], text[at]) != text[at]:
                self._next_token[ngram] = ""

    def for_rows(self, rows: Sequence[Sequence[Reply]], limit: int) -> list[list[int]]:
        """A draft for each row, all cut to the length of the shortest."""
        drafts: list[list[int]] = []
        for reply, *_ in rows:
            drafts.append(self._draft(reply, limit) if limit and reply.params.keep_kv_cache else [])
            limit = len(drafts[-1])
        return [draft[:limit] for draft in drafts]

    def _draft(self, reply: Reply, limit: int) -> list[int]:
        known = _text([*reply.prompt, *reply.tokens])
        ngram, draft = known[-NGRAM:], list[int]()
        while len(draft) < min(limit, reply.params.max_new_tokens - len(reply.tokens) - 1):
            if not (token := self._next_token.get(ngram)):
                at = known.rfind(ngram, 0, -1)
                token = known[at + len(ngram)] if at >= 0 else ""
            if not token or ord(token) in reply.params.stop:
                break
            draft.append(ord(token))
            ngram = ngram[1:] + token
        return draft


def next_max_draft(max_draft: int, accepted: int) -> int:
    """The next limit on draft length, given how many tokens were accepted. A miss halves it."""
    return min(max_draft + 2, MAX_DRAFT_TOKENS) if accepted else max(max_draft // 2, 1)


def _text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
