"""The model's side of a session. An operation that fails changes nothing."""

import math
import shutil
import tempfile
import weakref
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from stemloop.chat.messages import call_message
from stemloop.errors import InputError
from stemloop.learner.learner import OPTIMIZER, LocalLearner
from stemloop.learner.losses import CrossEntropy, PolicyLoss, RatioLoss
from stemloop.model.config import LoraConfig
from stemloop.model.resolve import ADAPTER_CONFIG, ModelSource
from stemloop.protocols import Loss
from stemloop.records import AdamParams, Datum, ForwardBackwardOutput, Json, SamplingParams
from stemloop.sampler.sampler import local_sampler
from stemloop.sessions import protocol as wire
from stemloop.sessions.shared_model import STATE, SharedModel
from stemloop.sessions.tokenization import lessons_of, prompt_of
from stemloop.utils import files
from stemloop.utils.files import read_json

# Of an uploaded adapter's settings, peft sees only these: others make it import or fetch things.
SETTINGS = {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "fan_in_fan_out"}
SETTINGS |= {"target_modules", "rank_pattern", "alpha_pattern", "layers_to_transform"}
OWNER_ONLY = 0o700  # a server's key guards what its clients train


class Trainee:
    """Has a method for each of `wire.OPERATIONS`."""

    def __init__(self, host: SharedModel, asked: wire.Open) -> None:
        self.host, source = host, host.start_for(asked.model)
        lora = LoraConfig(rank=asked.lora_rank, alpha=asked.lora_alpha, targets=asked.lora_targets)
        self._take(LocalLearner(host.adapter(source, lora, asked.seed)))
        self._start = LocalLearner(self.learner.policy.replica())

    def _take(self, learner: LocalLearner) -> None:
        self.learner, self.sampler = learner, local_sampler(learner.policy)
        self.sampler.version = learner.version
        self._before_batch: list[Tensor | None] | None = None  # the gradient, to go back to
        self.unsaved = False  # whether it has updates that no checkpoint holds

    @property
    def description(self) -> Json:
        root = self.host.source.root
        return {"base": root.name, "base_sha256": root.fingerprint, **vars(self.host.limits)}

    @cached_property
    def scratch(self) -> Path:
        """Holds files on their way to or from the client."""
        folder = tempfile.mkdtemp(prefix="stemloop-")
        weakref.finalize(self, shutil.rmtree, folder, True)
        return Path(folder)

    def sample(self, asked: wire.Sample) -> Json:
        chat, groups = self.host.chat, []
        stop = chat.stop if asked.stop is None else frozenset(asked.stop)
        shared = SamplingParams(1, asked.temperature, stop, asked.keep, asked.top_p, asked.top_k)
        read = [prompt_of(self.host, each, f"prompts.{i}") for i, each in enumerate(asked.prompts)]
        self.host.make_room_for(self.sampler)
        try:
            for prompt, (tokens, _) in zip(asked.prompts, read, strict=True):
                params = replace(shared, max_new_tokens=prompt.max_new_tokens)
                groups.append([self.sampler.submit(tokens, seed, params) for seed in prompt.seeds])
            while self.sampler.step():
                pass
        except BaseException:
            self.sampler.reset()
            raise
        answers = []
        for group, (tokens, tools) in zip(groups, read, strict=True):
            replies = []
            for turn in (outcome.result() for outcome in group):
                parsed = chat.parse(tokens, turn.tokens, tools)
                own = {key: getattr(turn, key) for key in ("tokens", "logprobs", "finish")}
                message = call_message(parsed.content, parsed.calls)
                replies.append(own | {"message": message, "broken_calls": parsed.broken})
            answers.append({"prompt": tokens, "replies": replies})
        return {"version": self.sampler.version, "groups": answers}

    def encode(self, asked: wire.Encode) -> Json:
        return {"data": [wire.row_of(datum) for datum in lessons_of(self.host, asked)]}

    def logprobs(self, asked: wire.Logprobs) -> Json:
        asked.check(self.host.limits)
        learner = self._start if asked.reference else self.learner
        return _shown(learner.logprobs([row.datum for row in asked.data], asked.temperature))

    def forward_backward(self, asked: wire.ForwardBackward) -> Json:
        asked.check(self.host.limits)
        data = [row.datum for row in asked.data]
        # `stemloop grpo` has its own way with what is not finite: it skips the update, and says so.
        strict = asked.loss != "grpo"
        done = self.add_gradient(data, _loss(asked), asked.temperature, strict, asked.continues)
        return _shown(done)

    def add_gradient(
        self,
        data: list[Datum],
        loss: Loss,
        temperature: float = 1.0,
        strict: bool = True,
        continues: bool = False,
    ) -> ForwardBackwardOutput:
        trained = self.learner.trained.values()
        if not continues or self._before_batch is None:
            self._before_batch = [None if p.grad is None else p.grad.clone() for p in trained]
        try:
            done = self.learner.forward_backward(data, loss, temperature)
            finite = all(p.grad is None or p.grad.isfinite().all() for p in trained)
            if strict and not (finite and math.isfinite(done.loss)):
                raise InputError("the loss or its gradient is not finite; nothing was added")
        except BaseException:
            for parameter, gradient in zip(trained, self._before_batch, strict=True):
                parameter.grad = gradient
            self._before_batch = None
            raise
        return done

    def optim_step(self, asked: wire.OptimStep) -> Json:
        self.unsaved, self._before_batch = True, None
        norm = self.learner.optim_step(AdamParams(**dict(asked)))
        return {"grad_norm": norm if math.isfinite(norm) else None}

    def sync(self, asked: wire.Sync) -> Json:
        weights = self.learner.snapshot()
        self.sampler.load(
            weights if asked.version is None else replace(weights, version=asked.version)
        )
        return {"version": self.sampler.version}

    def save(self, asked: wire.Save) -> Json:
        target = self.host.checkpoint(asked.name)
        if target.exists() and not asked.overwrite:
            raise InputError(
                f"the checkpoint {asked.name} exists; overwrite it, or use another name"
            )
        if target.exists():
            self.host.state_in(target)  # so that nobody else's folder is replaced
        with files.atomic_folder(target, OWNER_ONLY) as folder:
            self.learner.save(folder, asked.optimizer)
            base = {"base_sha256": self.host.source.root.fingerprint}
            files.write_json(folder / "state.json", STATE | base | {"step": self.learner.version})
        self.unsaved &= not asked.optimizer
        return {"name": asked.name}

    def load(self, asked: wire.Checkpoint) -> Json:
        return self._load(self.host.saved(asked.name), asked.name, asked.optimizer)

    def pack(self, asked: wire.Pack) -> Json:
        self.learner.save(self.scratch, asked.optimizer)
        names = [*wire.FILES[: 2 + asked.optimizer], *wire.TOKENIZER]
        return {"files": [name for name in names if (self.scratch / name).exists()]}

    def unpack(self, asked: wire.Unpack) -> Json:
        if not (file := self.scratch / ADAPTER_CONFIG).exists():
            raise InputError(f"{ADAPTER_CONFIG} has not been sent")
        files.write_json(file, {k: v for k, v in read_json(file).items() if k in SETTINGS})
        result = self._load(self.scratch, "the adapter", asked.optimizer)
        if asked.start:
            self._start = LocalLearner(self.learner.policy.replica())
        return result

    def _load(self, folder: Path, name: str, optimizer: bool) -> Json:
        if optimizer and not (folder / OPTIMIZER).exists():
            raise InputError(f"{name} was saved without its optimizer")
        host, settings = self.host, read_json(folder / ADAPTER_CONFIG)
        size = {"lora_rank": settings.get("r"), "lora_alpha": settings.get("lora_alpha")}
        own = wire.checked(wire.Open, size)
        source = ModelSource(name, folder, False, host.source.root)
        lora = LoraConfig(rank=own.lora_rank, alpha=own.lora_alpha)
        learner = LocalLearner(host.adapter(source, lora))
        if optimizer:
            learner.restore(folder)
        self._take(learner)
        return {"version": learner.version}


def _loss(asked: wire.ForwardBackward) -> Loss:
    if asked.loss == "cross_entropy":
        return CrossEntropy()
    if asked.loss == "grpo":
        return PolicyLoss(asked.algo)
    return RatioLoss(asked.loss, asked.clip_low, asked.clip_high)


def _shown(done: ForwardBackwardOutput) -> Json:
    if not all(math.isfinite(sum(own)) for own in done.logprobs):
        raise InputError("the model's outputs are not finite; load a checkpoint, and lower lr")
    return vars(done) | {"loss": done.loss if math.isfinite(done.loss) else None}
