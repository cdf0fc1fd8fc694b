"""A session on a server as the Sampler and the Learner of a run, whose folder stays here."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from stemloop.backends.base import Backend
from stemloop.errors import InputError
from stemloop.learner.losses import PolicyLoss
from stemloop.model.config import LoraConfig, ModelOptions
from stemloop.model.resolve import ADAPTER_CONFIG, ModelSource
from stemloop.protocols import Learner, Loss, Sampler, Weights
from stemloop.records import AdamParams, Datum, ForwardBackwardOutput, Json, SamplingParams, Turn
from stemloop.sessions.protocol import turn_of
from stemloop.sessions.transport import Link
from stemloop.utils import files
from stemloop.utils.files import read_json
from stemloop.utils.secrets import scrub

MOST_REPLIES = 4096  # in one request


class RemoteSampler:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.waiting: dict[
            tuple[SamplingParams, tuple[int, ...]], list[tuple[int, Future[Turn]]]
        ] = {}

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        outcome: Future[Turn] = Future()
        self.waiting.setdefault((params, tuple(prompt)), []).append((seed, outcome))
        return outcome

    def step(self) -> bool:
        """One request, for as many of the waiting replies as it can hold."""
        if not self.waiting:
            return False
        shared = replace(next(iter(self.waiting))[0], max_new_tokens=0)
        prompts: list[Json] = []
        groups: list[list[tuple[int, Future[Turn]]]] = []
        size = 1000
        for params, tokens in list(self.waiting):
            if replace(params, max_new_tokens=0) != shared:
                continue
            seeds = [seed for seed, _ in self.waiting[params, tokens]]
            size += 8 * len(tokens) + 21 * len(seeds) + 100
            if groups and (size > self.link.most_bytes or sum(map(len, groups)) > MOST_REPLIES):
                break
            prompts.append(
                {"tokens": tokens, "seeds": seeds, "max_new_tokens": params.max_new_tokens}
            )
            groups.append(self.waiting.pop((params, tokens)))
        settings = {key: getattr(shared, key) for key in ("temperature", "top_p", "top_k")}
        settings["keep"] = shared.keep_kv_cache
        found = self.link.call("sample", prompts=prompts, stop=sorted(shared.stop), **settings)
        for waiting, group in zip(groups, found["groups"], strict=True):
            for (_, outcome), reply in zip(waiting, group["replies"], strict=True):
                outcome.set_result(turn_of(group["prompt"], reply, found["version"]))
        return True

    def load(self, weights: Weights) -> None:
        self.link.call("sync", version=weights.version)


class RemoteLearner:
    """`base` and `tokenizer` are this machine's, and go into what is saved."""

    def __init__(self, link: Link, base: str, tokenizer: Any) -> None:
        self.link, self.base, self.tokenizer = link, base, tokenizer

    def forward_backward(
        self, data: Sequence[Datum], loss: Loss, temperature: float
    ) -> ForwardBackwardOutput:
        named = (
            {"loss": "grpo", "algo": loss.algo.model_dump()} if isinstance(loss, PolicyLoss) else {}
        )
        return self.link.run("forward_backward", data, temperature=temperature, **named)

    def optim_step(self, adam: AdamParams) -> float:
        norm = self.link.call("optim_step", **vars(adam))["grad_norm"]
        return math.nan if norm is None else float(norm)

    def logprobs(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardBackwardOutput:
        return self.link.run("logprobs", data, temperature=temperature, reference=reference)

    def snapshot(self) -> Weights:
        return Weights(0, {})  # the tensors never leave the server

    def save(self, folder: Path, optimizer: bool) -> None:
        self.link.download(folder, optimizer)
        settings = read_json(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": self.base}
        files.write_json(folder / ADAPTER_CONFIG, settings)
        self.tokenizer.save_pretrained(folder)

    def restore(self, folder: Path) -> None:
        self.link.upload(folder, optimizer=True)


class RemoteBackend(Backend):
    """Of a model on the hub, only the tokenizer and config are fetched."""

    def __init__(self, source: ModelSource, config: ModelOptions, lora: LoraConfig | None) -> None:
        from stemloop.sessions.protocol import Open
        from stemloop.sessions.transport import Http

        if not (lora := lora or LoraConfig(rank=1)).rank:
            raise InputError("a server trains adapters only: set lora.rank above 0")
        super().__init__(source, config, lora)
        root, self.url = source.root, str(config.backend.url)
        asked = Open(
            model=root.name if root.on_hub else root.fingerprint,
            lora_rank=lora.rank,
            lora_alpha=lora.alpha,
            lora_targets=lora.targets,
            seed=config.seed,
        )
        try:
            self.link = Http(self.url, None, asked)
        except InputError as error:
            raise InputError(str(error).replace(asked.model or "", root.name)) from error
        self.stack.callback(self.link.close)
        self.link.keep_alive()
        root = replace(root, known=self.link.description["base_sha256"])
        self.source = replace(source, base=root) if source.base else root

    def load(self, tokenizer: Any) -> str:
        from stemloop.model.loading import check_shareable

        self.tokenizer = tokenizer
        if self.source.base:
            self.source.check_base()
            check_shareable(self.source, None)
            self.link.upload(self.source.with_weights(), optimizer=False, start=True)
        return f"on {scrub(self.url)}"

    def learner(self, keep_reference: bool = False) -> Learner:
        from stemloop.backends.remote import RemoteLearner

        return RemoteLearner(self.link, self.source.root.address, self.tokenizer)

    def sampler(self) -> Sampler:
        from stemloop.backends.remote import RemoteSampler

        return RemoteSampler(self.link)
