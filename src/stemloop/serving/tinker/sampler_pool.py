"""Sample from any number of weight snapshots, with only a few samplers loaded at once."""

import math
import shutil
import tempfile
import weakref
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stemloop.errors import InputError
from stemloop.learner.learner import LocalLearner
from stemloop.model.policy import Policy
from stemloop.model.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource
from stemloop.sampler.sampler import PlainSampler, local_sampler
from stemloop.serving.engine import Engine
from stemloop.serving.tinker.sampling import SampleJob
from stemloop.serving.tinker.schemas import Result, error_result, result_or_error
from stemloop.sessions.shared_model import SharedModel

MAX_LOADED_SAMPLERS = 4


@dataclass(eq=False)
class SamplerWeights:
    """The weights of a sampling client. They are kept on disk, where they take no memory."""

    source: ModelSource
    path: str | None = None  # tinker://
    follows: str | None = None  # the id of a model whose later "inflight" saves replace these


def copy_weights(
    origin: Policy | Path, root: ModelSource, path: str | None = None, follows: str | None = None
) -> SamplerWeights:
    """Copy a policy's or a checkpoint's adapter, because either may change or be deleted."""
    folder = Path(tempfile.mkdtemp(prefix="stemloop-"))
    source = ModelSource(path or "the sampler's weights", folder, False, root)
    weakref.finalize(weights := SamplerWeights(source, path, follows), shutil.rmtree, folder, True)
    if isinstance(origin, Policy):
        origin.model.save_pretrained(str(folder), save_embedding_layers=False)
    else:
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            shutil.copyfile(origin / name, folder / name)
    return weights


@dataclass
class _Queued:
    weights: SamplerWeights
    job: SampleJob
    result: Future[Result]
    unfinished: int = 0


class SamplerPool:
    """An LRU pool of samplers. Only `submit` and `queued` may be used off the engine's thread."""

    def __init__(self, shared: SharedModel, engine: Engine) -> None:
        self.shared, self.engine = shared, engine
        self.loaded = weakref.WeakKeyDictionary[SamplerWeights, PlainSampler]()
        self._busy: Counter[SamplerWeights] = Counter()
        self._waiting: deque[_Queued] = deque()
        self._submitted = self._answered = 0

    @property
    def queued(self) -> int:
        return self._submitted - self._answered

    def submit(self, weights: SamplerWeights, job: SampleJob, result: Future[Result]) -> None:
        self._submitted += job.request.num_samples
        self._waiting.append(_Queued(weights, job, result))
        self.engine.call(self._admit)

    def offer(self, weights: SamplerWeights, policy: Policy) -> None:
        """If there is room, load weights that are in memory now, to avoid reading them back."""
        if self._make_room():
            self.loaded[weights] = local_sampler(policy)

    def _make_room(self) -> bool:
        idle = [weights for weights in self.loaded if weights not in self._busy]
        if idle and len(self.loaded) >= MAX_LOADED_SAMPLERS:
            self.loaded.pop(idle[0]).reset()
        return len(self.loaded) < MAX_LOADED_SAMPLERS

    def _admit(self) -> None:
        """Start requests in order of arrival. Those for the same weights start together."""
        groups: dict[SamplerWeights, list[_Queued]] = {}
        while self._waiting:
            weights = self._waiting[0].weights
            if weights not in self._busy and len(self._busy) >= MAX_LOADED_SAMPLERS:
                break
            self._busy[weights] += 1
            groups.setdefault(weights, []).append(self._waiting.popleft())
        for weights, entries in groups.items():
            try:
                sampler = self._load(weights)
                _score_prompts(sampler, [entry.job for entry in entries])
            except Exception as error:
                for entry in entries:
                    self._finish(entry, error_result(error))
                continue
            for entry in entries:
                replies = entry.job.create_replies()
                entry.unfinished = len(replies)
                for reply in replies:
                    reply.outcome.add_done_callback(partial(self._on_reply_done, entry))
                self.engine.start(sampler, replies)

    def _load(self, weights: SamplerWeights) -> PlainSampler:
        for other, idle in list(self.loaded.items()):
            if other not in self._busy:
                idle.reset()  # frees its cache, and its packed copy of the base
        if (sampler := self.loaded.pop(weights, None)) is None:
            self._make_room()
            sampler = local_sampler(self.shared.load_adapter(weights.source, None))
        self.loaded[weights] = sampler  # the most recently used comes last
        return sampler

    def _on_reply_done(self, entry: _Queued, _: Any) -> None:
        entry.unfinished -= 1
        if not entry.unfinished:
            self._finish(entry, result_or_error(entry.job.to_protobuf))

    def _finish(self, entry: _Queued, result: Result) -> None:
        self._busy -= Counter([entry.weights])
        self._answered += entry.job.request.num_samples
        entry.result.set_result(result)
        if self._waiting:
            self.engine.call(self._admit)


def _score_prompts(sampler: PlainSampler, requests: list[SampleJob]) -> None:
    if wanted := {each: datum for each in requests if (datum := each.prompt_datum)}:
        output = LocalLearner(sampler.policy).logprobs(list(wanted.values()), 1.0)
        if not all(math.isfinite(sum(row)) for row in output.logprobs):
            raise InputError("the model's outputs are not finite; if it was training, lower lr")
        for each, logprobs in zip(wanted, output.logprobs, strict=True):
            each.prompt_logprobs = logprobs
