"""Where a job's model runs: in this process, or on a server."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.errors import InputError
from stemloop.learner.colocated import Colocated
from stemloop.model.config import LoraConfig, ModelOptions
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Learner, Sampler
from stemloop.rollout.scorer import Scorer
from stemloop.utils.secrets import scrub

if TYPE_CHECKING:
    from stemloop.model.policy import Policy
    from stemloop.sampler.sampler import PlainSampler


class Backend(ABC):
    """`lora` is None for a model that is only sampled from.

    Call `load`, then `learner` if there is one, then the rest.
    """

    disaggregated = False  # whether sampling can go on during an update

    def __init__(self, source: ModelSource, config: ModelOptions, lora: LoraConfig | None) -> None:
        self.source, self.config, self.lora = source, config, lora
        self.stack = ExitStack()

    @abstractmethod
    def load(self, tokenizer: Any) -> str:
        """Returns a few words on how the model runs."""

    @abstractmethod
    def learner(self, keep_reference: bool = False) -> Learner: ...

    @abstractmethod
    def sampler(self) -> Sampler: ...

    def scorer(self, env: Env, config: EnvConfig, steps: int = 0) -> Scorer:
        return Scorer(env, config, steps)

    def close(self) -> None:
        self.stack.close()


class Local(Backend):
    policy: "Policy"
    _sampler: "PlainSampler | None" = None

    def load(self, tokenizer: Any) -> str:
        from stemloop.model.hardware import release_memory
        from stemloop.model.loading import load_policy

        release_memory()
        config = self.config
        self.policy = load_policy(self.source, tokenizer, config.backend, self.lora, config.seed)
        return str(self.policy)

    def learner(self, keep_reference: bool = False) -> Learner:
        from stemloop.learner.learner import LocalLearner

        return Colocated(LocalLearner(self.policy, keep_reference), self._make_room)

    def sampler(self) -> Sampler:
        from stemloop.sampler.sampler import local_sampler

        self._sampler = local_sampler(self.policy)
        return self._sampler

    def _make_room(self) -> None:
        """The update will outdate all that the sampler has made from the weights."""
        if self._sampler:
            self._sampler.forget()


class Remote(Backend):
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
