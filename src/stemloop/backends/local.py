"""The backend that trains and samples in this process, on one device."""

from typing import TYPE_CHECKING, Any

from stemloop.backends.base import Backend
from stemloop.learner.colocated import ColocatedLearner
from stemloop.protocols import Learner, Sampler

if TYPE_CHECKING:
    from stemloop.model.policy import Policy
    from stemloop.sampler.sampler import PlainSampler


class LocalBackend(Backend):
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

        return ColocatedLearner(
            LocalLearner(self.policy, keep_reference), self._free_sampler_memory
        )

    def sampler(self) -> Sampler:
        from stemloop.sampler.sampler import local_sampler

        self._sampler = local_sampler(self.policy)
        return self._sampler

    def _free_sampler_memory(self) -> None:
        """Free the sampler's caches. The coming update makes them stale anyway."""
        if self._sampler:
            self._sampler.forget()
