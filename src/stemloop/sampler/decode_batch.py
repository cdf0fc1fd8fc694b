"""A batch of replies that are decoded together: its KV cache and its attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from stemloop.model.tree_attention import LayerSpec, additive_mask
from stemloop.sampler.limits import MAX_DRAFT_TOKENS
from stemloop.sampler.prefix_cache import PrefixCache
from stemloop.sampler.sampling import Reply

PartialAttention = tuple[Tensor, Tensor]  # the output over some of the keys, and its log-sum-exp


@dataclass(frozen=True, eq=False)
class SharedPrefix:
    """A prefix of many prompts, such as a system prompt. All batches share its KV cache."""

    tokens: Sequence[int]
    kv: Tensor  # [layers, 2, kv_heads, tokens, dim]

    def attend(self, layer: LayerSpec, q: Tensor, positions: Tensor) -> PartialAttention:
        """q and the output are [kv_heads, tokens, group, dim]; the log-sum-exp has a dim of 1."""
        k, v = self.kv[layer.index]
        scores = layer.cap(q.flatten(1, 2) @ k.mT).unflatten(1, q.shape[1:3]).float()
        if layer.window is not None:
            far = positions[:, None] - torch.arange(k.shape[1], device=q.device) >= layer.window
            scores.masked_fill_(far[:, None], -1e30)  # finite, as all keys may be masked
        top = scores.amax(-1, keepdim=True)
        total = scores.sub_(top).exp_().sum(-1, keepdim=True)
        out = (scores.div_(total).to(v.dtype).flatten(1, 2) @ v).view_as(q)
        return out, total.log_().add_(top)


class DecodeBatch:
    """The replies to one micro-batch of prompts. All have the same length so far.

    The prompts' keys and values are stored once, and one matrix product serves every row. A row
    stands for all replies that are identical so far. Its generated tokens' keys and values are in
    one lane (one index of the batch dimension) of `tail`.
    """

    def __init__(
        self,
        prefix: SharedPrefix | None,
        prompts: Tensor,
        positions: Tensor,
        visible: Tensor,
        rows: list[list[Reply]],
        cache: PrefixCache | None,
    ) -> None:
        """`prompts` is the KV cache of the nodes below the prefix. `visible` is [rows, nodes]."""
        self.prefix, self.prompts, self.positions = prefix, prompts, positions
        self.visible, self.rows, self.cache = visible, rows, cache
        self.lanes = sum(map(len, rows))
        self.longest = max(reply.params.max_new_tokens for row in rows for reply in row)
        self.size = len(positions) + self.lanes * self.longest
        self.length = 0
        self.drafts: list[list[int]] = []  # for the next pass: none, or one for each row
        self.max_draft = MAX_DRAFT_TOKENS
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}

    @property
    def width(self) -> int:
        """Tokens per row in the next pass: the last one sampled, and its draft."""
        return 1 + len(self.drafts[0]) if self.drafts else 1

    @cached_property
    def tail(self) -> Tensor:
        """[layers, 2, lanes, kv_heads, tokens, dim], allocated only once decoding starts."""
        layers, _, heads, _, dim = self.prompts.shape
        return self.prompts.new_empty(layers, 2, self.lanes, heads, self.longest, dim)

    def advance(self) -> None:
        """After sampling, fork the rows whose replies have diverged, and drop finished ones."""
        lanes: list[list[Reply]] = []
        forks: list[tuple[int, list[Reply]]] = []
        for lane, row in enumerate(self.rows):
            by_token: dict[int, list[Reply]] = {}
            for reply in row:
                if not reply.done:
                    by_token.setdefault(reply.tokens[-1], []).append(reply)
            kept = next((reply for reply in row if reply.done and reply.params.keep_kv_cache), None)
            if kept and self.cache and self.length:
                run = [*kept.prompt, *kept.tokens[:-1]]
                self.cache.add(run, *self._lane(lane))
            first, *others = list(by_token.values()) or [[]]
            lanes.append(first)
            forks += [(lane, other) for other in others]
        # Rows keep their lanes where they can, since a move copies the lane.
        count = sum(map(bool, lanes)) + len(forks)
        movers = forks + [(lane, row) for lane, row in enumerate(lanes) if row and lane >= count]
        self.rows = (lanes + [[] for _ in forks])[:count]
        sources = list(range(count))
        holes = [lane for lane, row in enumerate(self.rows) if not row]
        for hole, (lane, row) in zip(holes, movers, strict=True):
            self.rows[hole], sources[hole] = row, lane
            if self.length:
                self._move(lane, hole)
        self.visible, self.drafts = self.visible[sources], []
        self._masks.clear()

    def _lane(self, lane: int) -> tuple[Tensor, Sequence[int]]:
        """A KV tensor, and the indices of this lane's tokens in it."""
        return self.tail[:, :, lane], range(self.length)

    def _move(self, lane: int, to: int) -> None:
        self.tail[:, :, to, :, : self.length] = self.tail[:, :, lane, :, : self.length]

    def next_tokens(self) -> list[int]:
        pairs = zip(self.rows, self.drafts or [[] for _ in self.rows], strict=True)
        return [token for row, draft in pairs for token in (row[0].tokens[-1], *draft)]

    def next_positions(self) -> list[int]:
        steps = range(self.length, self.length + self.width)
        return [len(row[0].prompt) + step for row in self.rows for step in steps]

    def follows_draft(self, place: int) -> bool:
        """Whether every reply has just drawn its draft's token at this place, and goes on."""
        return place < self.width - 1 and all(
            reply.tokens[-1] == draft[place] and not reply.done
            for row, draft in zip(self.rows, self.drafts, strict=True)
            for reply in row
        )

    def attend(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, prefix: PartialAttention | None
    ) -> Tensor:
        """Attention for each row's last token and its draft.

        The attention over the shared `prefix` is merged in by its log-sum-exp. q and the result are
        [kv_heads, rows x width, group, dim], and k and v are [kv_heads, rows x width, dim].
        """
        (heads, _, group, dim), rows, width = q.shape, len(self.rows), self.width
        tail, end = self.tail[layer.index, :, :rows], self.length + width
        for half, new in zip(tail, (k, v), strict=True):
            half[:, :, self.length : end] = new.unflatten(1, (rows, width)).transpose(0, 1)
        start = 0 if layer.window is None else max(self.length + 1 - layer.window, 0)
        own_k, own_v = tail[:, :, :, start:end]
        shared_k, shared_v = self.prompts[layer.index]
        by_row = q.reshape(heads, rows, -1, dim).transpose(0, 1)
        shared = layer.cap(q.flatten(1, 2) @ shared_k.mT).view(heads, rows, width, group, -1)
        own = layer.cap(by_row @ own_k.mT).transpose(0, 1).unflatten(2, (width, group))
        on_prompts, on_tail = self._mask(layer.window, start, q.dtype)
        parts = [shared.add_(on_prompts), own.add_(on_tail) if width > 1 else own]
        parts += [prefix[1].unflatten(1, (rows, width))] if prefix else []
        weights = torch.cat(parts, -1).softmax(-1, dtype=torch.float32).to(v.dtype).flatten(2, 3)
        on_shared, on_own, *on_prefix = weights.split([part.shape[-1] for part in parts], -1)
        out: Tensor = (on_shared.flatten(1, 2) @ shared_v).view(heads, rows, -1, dim)
        if prefix:
            out.addcmul_(on_prefix[0], prefix[0].reshape(out.shape))
        return out.add_((on_own.transpose(0, 1) @ own_v).transpose(0, 1)).view(q.shape)

    def _mask(self, window: int | None, start: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """For the prompts, [rows, width, 1, nodes], and for the tail, [width, 1, tokens]."""
        if window not in self._masks:
            tail = torch.arange(start, self.length + self.width, device=self.visible.device)
            behind = tail[-self.width :, None] - tail
            prompts, own = self.visible[:, None], behind >= 0
            if window is not None:
                here = tail.new_tensor(self.next_positions()).view(-1, self.width, 1)
                prompts, own = prompts & (here - self.positions < window), own & (behind < window)
            self._masks[window] = (
                additive_mask(prompts, dtype)[:, :, None],
                additive_mask(own, dtype)[:, None],
            )
        return self._masks[window]


class DecodeAttention:
    """Attention for one decode step of several batches. Each shared prefix is one product."""

    def __init__(self, batches: Sequence[DecodeBatch]) -> None:
        self.by_prefix: dict[SharedPrefix | None, list[DecodeBatch]] = {}
        for batch in batches:
            self.by_prefix.setdefault(batch.prefix, []).append(batch)
        self.batches = [batch for same in self.by_prefix.values() for batch in same]
        tokens = [token for batch in self.batches for token in batch.next_tokens()]
        positions = [position for batch in self.batches for position in batch.next_positions()]
        device = batches[0].prompts.device
        self.tokens, self.positions = torch.tensor([tokens, positions], device=device)

    def attend(self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, start, outs = (q * layer.scale).contiguous(), 0, []
        for prefix, batches in self.by_prefix.items():
            sizes = [len(batch.rows) * batch.width for batch in batches]
            span = slice(start, start := start + sum(sizes))
            from_prefix: Sequence[PartialAttention | None] = [None] * len(batches)
            if prefix:
                out, logsumexp = prefix.attend(layer, q[:, span], self.positions[span])
                from_prefix = list(zip(out.split(sizes, 1), logsumexp.split(sizes, 1), strict=True))
            parts = zip(*(x[:, span].split(sizes, 1) for x in (q, k, v)), from_prefix, strict=True)
            outs += [batch.attend(layer, *own) for batch, own in zip(batches, parts, strict=True)]
        return outs[0] if len(outs) == 1 else torch.cat(outs, 1)
