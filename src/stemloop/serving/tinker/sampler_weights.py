"""The weights of a sampling client. They wait on disk, where they take no memory."""

import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

from stemloop.model.policy import Policy
from stemloop.model.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource


@dataclass(eq=False)
class Frozen:
    source: ModelSource
    path: str | None = None  # tinker://
    follows: str | None = None  # the model whose later "inflight" saves take its place

    @classmethod
    def of_policy(cls, policy: Policy, root: ModelSource, follows: str | None) -> "Frozen":
        frozen = cls._in_scratch(root, None, follows)
        policy.model.save_pretrained(str(frozen.source.folder), save_embedding_layers=False)
        return frozen

    @classmethod
    def of_checkpoint(cls, folder: Path, root: ModelSource, path: str) -> "Frozen":
        """A copy, since the checkpoint may be overwritten or deleted."""
        frozen = cls._in_scratch(root, path, None)
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            shutil.copyfile(folder / name, frozen.source.folder / name)
        return frozen

    @classmethod
    def _in_scratch(cls, root: ModelSource, path: str | None, follows: str | None) -> "Frozen":
        folder = Path(tempfile.mkdtemp(prefix="stemloop-"))
        frozen = cls(
            ModelSource(path or "the sampler's weights", folder, False, root), path, follows
        )
        weakref.finalize(frozen, shutil.rmtree, folder, True)
        return frozen
