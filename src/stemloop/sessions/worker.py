"""The worker of one session."""

import itertools
import math
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from stemloop.chat.messages import call_message
from stemloop.errors import InputError
from stemloop.learner.learner import OPTIMIZER_FILE, LocalLearner
from stemloop.model.config import LoraConfig
from stemloop.model.resolve import ADAPTER_CONFIG, ModelSource
from stemloop.protocols import Loss
from stemloop.records import Datum, ForwardBackwardOutput, Json, SamplingParams, Turn
from stemloop.sampler.sampler import local_sampler
from stemloop.sessions import messages
from stemloop.sessions.shared_model import STATE_HEADER, SharedModel
from stemloop.sessions.tokenization import encode_conversation, encode_prompt
from stemloop.utils import files
from stemloop.workers import messages as common
from stemloop.workers.validation import validate
from stemloop.workers.worker import Worker, build_loss

# The settings that are kept from an uploaded adapter. Others can make peft import or fetch things.
SAFE_SETTINGS = {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "fan_in_fan_out"}
SAFE_SETTINGS |= {"target_modules", "rank_pattern", "alpha_pattern", "layers_to_transform"}
SAFE_SETTINGS |= {"target_parameters", "exclude_modules"}
OWNER_ONLY = 0o700  # checkpoints are as private as the server's key


class SessionWorker(Worker):
    """Trains a LoRA adapter on a shared model. A request that fails changes nothing."""

    def __init__(self, model: SharedModel, request: messages.Open) -> None:
        super().__init__()
        self.model, source = model, model.find_source(request.model)
        targets = list(request.lora_targets) if request.lora_targets else None
        lora = LoraConfig(rank=request.lora_rank, alpha=request.lora_alpha, targets=targets)
        self._set_learner(LocalLearner(model.load_adapter(source, lora, request.seed)))
        self._reference = LocalLearner(self.learner.policy.replica())

    def _set_learner(self, learner: LocalLearner) -> None:
        self.learner, self.sampler = learner, local_sampler(learner.policy)
        self.sampler.version = learner.version
        self._grads_before_batch: list[Tensor | None] | None = None
        self.unsaved = False  # whether there are updates that no checkpoint holds

    @cached_property
    def transfer_folder(self) -> Path:
        """Holds files on their way to or from the client."""
        folder = tempfile.mkdtemp(prefix="stemloop-")
        weakref.finalize(self, shutil.rmtree, folder, True)
        return Path(folder)

    def generate(self, request: common.Generate) -> common.Generated:
        for i, group in enumerate(request.prompts):
            self.model.limits.check(group.tokens, f"prompts.{i}", group.params.max_new_tokens)
            self.model.grammars.check(group.params.grammar)
            for token, _ in group.params.logit_bias:
                self.model.limits.check([token], f"prompts.{i}.logit_bias")
        self.model.free_other_samplers(self.sampler)
        try:
            return super().generate(request)
        except BaseException:
            self.sampler.reset()
            self._unfinished.clear()
            raise

    def sample(self, request: messages.Sample) -> messages.Sampled:
        chat, ids, groups, tools = self.model.chat, itertools.count(), [], []
        stop = chat.stop if request.stop is None else frozenset(request.stop)
        settings = request.temperature, stop, request.keep, request.top_p, request.top_k
        for i, prompt in enumerate(request.prompts):
            tokens, prompt_tools = encode_prompt(self.model, prompt, f"prompts.{i}")
            params = SamplingParams(prompt.max_new_tokens, *settings)
            groups.append(
                common.PromptGroup(tokens, params, [(next(ids), s) for s in prompt.seeds])
            )
            tools.append(prompt_tools)
        turns = self.generate(common.Generate(groups))

        def parse(turn: Turn, prompt: Sequence[int], tools: list[Json]) -> messages.SampledReply:
            parsed = chat.parse(prompt, turn.tokens, tools)
            message = call_message(parsed.content, parsed.calls)
            return messages.SampledReply(
                turn.tokens, turn.logprobs, turn.finish, message, parsed.broken
            )

        sampled = [
            messages.SampledGroup(g.tokens, [parse(turns[i], g.tokens, t) for i, _ in g.replies])
            for g, t in zip(groups, tools, strict=True)
        ]
        return messages.Sampled(self.sampler.version, sampled)

    def encode(self, request: messages.Encode) -> list[messages.Encoded]:
        data = encode_conversation(self.model, request)
        return [messages.Encoded(datum.tokens, datum.weights) for datum in data]

    def logprobs(self, request: common.Logprobs) -> ForwardBackwardOutput:
        self._check_batch(request.data)
        learner = self._reference if request.reference else self.learner
        return _check_finite(learner.logprobs(request.data, request.temperature))

    def forward_backward(self, request: common.ForwardBackward) -> ForwardBackwardOutput:
        self._check_batch(request.data)
        # `stemloop grpo` handles a gradient that is not finite itself: it skips the update.
        options = request.temperature, request.loss != "grpo", request.continues
        return _check_finite(self.add_gradient(request.data, build_loss(request), *options))

    def _check_batch(self, data: Sequence[Datum]) -> None:
        self.model.limits.check_batch(data)
        for grammar in {span.grammar for datum in data for span in datum.grammars}:
            self.model.grammars.check(grammar)

    def add_gradient(
        self,
        data: Sequence[Datum],
        loss: Loss,
        temperature: float = 1.0,
        require_finite: bool = True,
        continues: bool = False,
    ) -> ForwardBackwardOutput:
        """Accumulate a gradient. On failure, go back to the gradient from before the batch."""
        trained = self.learner.trained.values()
        if not continues or self._grads_before_batch is None:
            self._grads_before_batch = [None if p.grad is None else p.grad.clone() for p in trained]
        try:
            output = self.learner.forward_backward(data, loss, temperature)
            finite = all(p.grad is None or p.grad.isfinite().all() for p in trained)
            if require_finite and not (finite and math.isfinite(output.loss)):
                raise InputError("the loss or its gradient is not finite; nothing was added")
        except BaseException:
            for parameter, gradient in zip(trained, self._grads_before_batch, strict=True):
                parameter.grad = gradient
            self._grads_before_batch = None
            raise
        return output

    def optim_step(self, request: common.OptimStep) -> float:
        self.unsaved, self._grads_before_batch = True, None
        norm = super().optim_step(request)
        return norm if math.isfinite(norm) else math.nan

    def save(self, request: messages.Save) -> str:
        name, target = request.name, self.model.checkpoint_path(request.name)
        if target.exists():
            if not request.overwrite:
                raise InputError(f"the checkpoint {name} exists; overwrite it, or use another name")
            self.model.read_state(target)  # refuses to replace a folder that is no checkpoint
        with files.atomic_folder(target, OWNER_ONLY) as folder:
            self.learner.save(folder, request.optimizer)
            base, step = self.model.source.root.fingerprint, self.learner.version
            state = STATE_HEADER | {"base_sha256": base, "step": step}
            files.write_json(folder / "state.json", state)
        self.unsaved &= not request.optimizer
        return name

    def load(self, request: messages.Load) -> int:
        return self._load(self.model.find_checkpoint(request.name), request.name, request.optimizer)

    def pack(self, request: messages.Pack) -> list[str]:
        self.learner.save(self.transfer_folder, request.optimizer)
        names = messages.ADAPTER_FILES + (messages.OPTIMIZER_FILES if request.optimizer else ())
        names += messages.TOKENIZER_FILES
        return [name for name in names if (self.transfer_folder / name).exists()]

    def unpack(self, request: messages.Unpack) -> int:
        if not (file := self.transfer_folder / ADAPTER_CONFIG).exists():
            raise InputError(f"{ADAPTER_CONFIG} has not been sent")
        settings = files.read_json(file)
        files.write_json(file, {key: settings[key] for key in settings if key in SAFE_SETTINGS})
        version = self._load(self.transfer_folder, "the adapter", request.optimizer)
        if request.start:
            self._reference = LocalLearner(self.learner.policy.replica())
        return version

    def _load(self, folder: Path, name: str, optimizer: bool) -> int:
        if optimizer and not (folder / OPTIMIZER_FILE).exists():
            raise InputError(f"{name} was saved without its optimizer")
        settings = files.read_json(folder / ADAPTER_CONFIG)
        valid = validate(messages.Open(None, settings.get("r", 0), settings.get("lora_alpha", 0)))
        source = ModelSource(name, folder, False, self.model.source.root)
        lora = LoraConfig(rank=valid.lora_rank, alpha=valid.lora_alpha)
        learner = LocalLearner(self.model.load_adapter(source, lora))
        if optimizer:
            learner.restore(folder)
        self._set_learner(learner)
        return learner.version


def _check_finite(output: ForwardBackwardOutput) -> ForwardBackwardOutput:
    if not all(math.isfinite(sum(row)) for row in output.logprobs):
        raise InputError("the model's outputs are not finite; load a checkpoint, and lower lr")
    return output
