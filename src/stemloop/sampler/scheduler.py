"""The scheduler: which tokens the next forward pass computes.

A pass is one flat batch: the last token of each reply that is decoding, its draft, and chunks of
prompts up to a budget. Replies hold slots only for the tokens that they have. When the cache is
full, those with the lowest priority are preempted, and later continue from what is still cached.

Replies that are identical so far have the same slots, so their tokens are computed once.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stemloop.model.layers import longrope
from stemloop.sampler.batch import Chunk, Slots
from stemloop.sampler.kv_cache import NO_SLOTS, KVCache
from stemloop.sampler.limits import MAX_DRAFT_TOKENS, MAX_GRAPH_TOKENS
from stemloop.sampler.sampling import Reply
from stemloop.sampler.speculative import NgramDrafter
from stemloop.sampler.state_cache import StateCache

MIN_CHUNK = 16  # tokens; a smaller chunk of a prompt would waste the pass


@dataclass(eq=False)
class Running:
    """A reply that holds slots."""

    reply: Reply
    slots: Slots  # of its prompt and its tokens
    computed: int = 0  # at least this many of them have their keys
    is_long: bool = False  # see model/layers/longrope.py
    tip: int | None = None  # the last slot that was computed for it

    def marked(self, tokens: Sequence[int]) -> list[int]:
        return list(longrope.marked(tokens, self.is_long))


@dataclass
class Pass:
    chunks: list[Chunk] = field(default_factory=list)
    last_slots: dict[Reply, int] = field(default_factory=dict)  # of the replies that draw a token
    drafts: dict[Reply, Slots] = field(default_factory=dict)


def by_priority(replies: Sequence[Reply]) -> list[Reply]:
    """A server's requests take turns, so that one with many replies does not hold up the rest.

    In a job, the longest conversations go first, or they would be evicted just before their turn.
    """
    counts, keys = Counter[object](), {}
    for reply in replies:
        if reply.request is None:
            keys[reply] = -len(reply.prompt) * reply.params.keep_kv_cache
        else:
            keys[reply] = counts[reply.request]
            counts[reply.request] += 1
    return sorted(replies, key=keys.__getitem__)


def _held(running: list[Running]) -> int:
    return len(np.unique(np.concatenate([each.slots for each in running])))


class Scheduler:
    """`prefill_budget` is in tokens. At `costly_depth`, attention doubles a token's cost."""

    def __init__(
        self, cache: KVCache, max_rows: int, prefill_budget: int, costly_depth: int
    ) -> None:
        self.cache, self.drafter, self.max_rows = cache, NgramDrafter(), max_rows
        self.prefill_budget, self.costly_depth = prefill_budget, costly_depth
        self.running: dict[Reply, Running] = {}
        self.passes = 0
        self.longest_short = longrope.longest_short(cache.policy.config)

    def schedule(self, replies: Sequence[Reply], plan: Pass) -> None:
        """Fill `plan` from replies in order of priority. Call `finish` even if this fails."""
        self.passes += 1
        decoding, prefilling = list[Running](), list[Running]()
        for each in self._admit(replies):
            self._skip_computed(each)
            (decoding if each.computed >= len(each.slots) - 1 else prefilling).append(each)
        room = 2 * self.max_rows - len(decoding)  # drafts don't speed up a pass that is large
        for each in decoding:
            still_short = room if each.is_long else self.longest_short - len(each.slots)
            limit = min(MAX_DRAFT_TOKENS, room, still_short)
            draft = each.marked(self.drafter.draft(each.reply, limit))
            path = self.cache.extend(each.slots, draft) if draft else None
            if path is not None:
                plan.drafts[each.reply] = path[len(each.slots) :]
            room -= max(self._add(plan, each, each.slots if path is None else path, draft) - 1, 0)
        self._add_prompts(plan, prefilling, bool(decoding))

    def tips(self) -> set[int]:
        return {each.tip for each in self.running.values() if each.tip is not None}

    def advance(self, reply: Reply, slot: int) -> int | None:
        """The reply has drawn the token after `slot`. Returns that token's slot, if it has one."""
        each = self.running[reply]
        each.tip = slot
        if reply.done or each.is_long != (len(reply) > self.longest_short):
            return None
        return self.cache.child(slot, *each.marked(reply.tokens[-1:]))

    def finish(self, plan: Pass, succeeded: bool) -> None:
        """Accepted drafts stay in the cache, where the next pass finds them."""
        if not succeeded:
            self.cache.computed_in[self.cache.computed_in == self.passes] = 0
            for each in self.running.values():
                each.computed = 0
            if states := self.cache.states:
                states.drop(list(states.rows))
        for slots in plan.drafts.values():
            self.cache.release(slots)
        self.release_finished()
        if self.cache.states:
            self.cache.states.prune(self.tips())

    def release_finished(self) -> None:
        for reply in [reply for reply in self.running if reply.done]:
            self.release(reply)
            self.drafter.learn(reply)

    def release(self, reply: Reply) -> None:
        wanted = reply.params.keep_kv_cache or not reply.done
        each = self.running.pop(reply)
        self.cache.release(each.slots, wanted)
        if self.cache.states and each.tip is not None and (wanted or reply.request is not None):
            self.cache.states.kept.add(each.tip)

    def _admit(self, replies: Sequence[Reply]) -> list[Running]:
        """Give replies slots for all their tokens. In a server, one that doesn't fit is passed."""
        chosen = dict.fromkeys(replies[: self.max_rows])
        # Preemption takes from the end, so first from those that are not in this pass at all.
        victims = {reply: None for reply in chosen if reply in self.running}
        victims |= {reply: None for reply in self.running if reply not in chosen}
        admitted: list[Running] = []
        for reply in chosen:
            victims.pop(reply, None)
            is_long = len(reply) > self.longest_short
            if reply in self.running and self.running[reply].is_long != is_long:
                self.release(reply)
            each = self.running.get(reply) or Running(reply, NO_SLOTS, is_long=is_long)
            if self._make_room(each, admitted, victims):
                self.running[reply] = each
                admitted.append(each)
            elif reply.request is None:
                break
        return admitted

    def _make_room(
        self, each: Running, admitted: list[Running], victims: dict[Reply, None]
    ) -> bool:
        """Extend a reply's path, and preempt victims only if that can make it fit."""
        new = each.marked(each.reply.span(len(each.slots), len(each.reply)))
        while new:
            path = self.cache.extend(each.slots, new, force=not (admitted or victims))
            if path is not None:
                each.slots = path
                break
            if not victims or (admitted and _held([each, *admitted]) + len(new) > self.cache.size):
                return False
            self.release(victims.popitem()[0])
        return True

    def _skip_computed(self, each: Running) -> None:
        """Move past the tokens that are cached, or that another reply has put in this pass."""
        missing = (self.cache.computed_in[each.slots[each.computed :]] == 0).nonzero()[0]
        each.computed = each.computed + int(missing[0]) if len(missing) else len(each.slots)
        if self.cache.states:
            self._go_back_to_state(each, self.cache.states)

    def _go_back_to_state(self, each: Running, states: StateCache) -> None:
        """Recurrent layers go on only from a slot that has a state, or that is in this pass."""
        start = wanted = min(each.computed, len(each.slots) - 1)
        slots, computed_in = each.slots, self.cache.computed_in
        if wanted and slots.item(wanted - 1) not in states.rows:
            states.kept.add(slots.item(wanted - 1))  # prompts part here, and more may follow
        while start and not (
            slots.item(start - 1) in states.rows or computed_in[slots[start - 1]] == self.passes
        ):
            start -= 1
        if start < wanted:
            each.computed = start

    def _add_prompts(self, plan: Pass, prefilling: list[Running], others_decode: bool) -> None:
        """Short prompts go first, but every fourth pass is in order of priority, so none starves.

        A server keeps its passes short, because every request waits for them: a token deep in a
        prompt counts for more, and while others decode, a request adds an eighth of the budget.
        """
        room = MAX_GRAPH_TOKENS - MIN_CHUNK - sum(len(chunk.tokens) for chunk in plan.chunks)
        budget = float(min(self.prefill_budget, room))
        requests = {each.reply.request for each in prefilling} - {None}
        if requests and others_decode:
            budget *= min(len(requests) / 8, 1)
        if self.passes % 4:
            prefilling.sort(key=lambda each: len(each.slots) - each.computed)
        for each in prefilling:
            self._skip_computed(each)
            cost = 1 + bool(requests) * each.computed / self.costly_depth
            count = (
                max(int(budget / cost), min(MIN_CHUNK, self.prefill_budget)) if budget > 0 else 0
            )
            budget -= cost * self._add(plan, each, each.slots[: each.computed + count], [])

    def _add(self, plan: Pass, each: Running, path: Slots, draft: list[int]) -> int:
        """Put the missing tokens of `path` in the pass, and return their number."""
        known, computed_in = len(each.slots), self.cache.computed_in
        start = min(each.computed, known - 1)  # logits are not cached, so the last token runs again
        while start < len(path) and computed_in[path[start]] == self.passes:
            start += 1
        if start < len(path):
            tokens = each.marked(each.reply.span(start, len(path))) + draft[max(start - known, 0) :]
            plan.chunks.append(Chunk(tokens[: len(path) - start], path))
            computed_in[path[start:]] = self.passes
        if len(path):
            each.tip = path.item(min(len(path), known) - 1)
        if len(path) >= known:
            plan.last_slots[each.reply] = each.slots.item(-1)
        return max(len(path) - start, 0)
