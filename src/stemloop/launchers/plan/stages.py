"""What each GPU of a stage holds, and the changes that would make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import ValidationError

from stemloop.backends import gpu_layout as layout
from stemloop.errors import InputError
from stemloop.launchers.plan.memory import Batch, Device, Memory, Parts
from stemloop.launchers.plan.model_shape import ModelShape
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.records import Json

RUNTIME = 2e9  # assumed for each process on a GPU: CUDA's context, kernels and NCCL's buffers


@dataclass(frozen=True)
class Role:
    """`count` GPUs that each hold `parts`, and may hold `limit`."""

    name: str
    count: int
    parts: Parts
    limit: float

    @property
    def excess(self) -> float:
        return max(sum(self.parts.values()) - self.limit, 0)


@dataclass(frozen=True)
class Stage:
    """One command's use of a model. `gpus` is None where their number is open."""

    name: str
    backend: BackendConfig
    lora: LoraConfig | None
    batch: Batch
    shape: ModelShape | None
    device: Device
    gpus: int | None
    max_staleness: int = 0
    reference: bool = False
    teacher: ModelShape | None = None

    @property
    def samples(self) -> bool:
        return self.name == "grpo"

    def check(self) -> None:
        if self.backend.quantize != "none" and self.lora and not self.lora.rank:
            raise InputError(
                "4-bit weights can't be trained: set lora.rank above 0, or backend.quantize=none"
            )
        heads = (self.shape.heads, self.shape.kv_heads) if self.shape else None
        layout.check_layout(self.backend, self.gpus, self.samples, self.max_staleness, heads)

    @cached_property
    def memory(self) -> Memory:
        assert self.shape
        return Memory(self.shape, self.backend, self.lora, self.batch, self.device)

    @cached_property
    def roles(self) -> list[Role]:
        memory, backend, size = self.memory, self.backend, self.device.size
        runtime = {"runtime": RUNTIME * self.device.cuda}
        alone = memory.sampler(own_base=True) | memory.sampling() | runtime
        if memory.full:  # it copies the weights that it has loaded, before it has a cache
            alone = _largest(alone, {"sampler": 2 * memory.copy} | runtime)
        if self.lora is None:
            return [Role("server", 1, alone, size)]
        held = memory.resident(self.reference) | self._teaching() | runtime
        work, apart = memory.learning(), layout.sampler_gpus(backend, self.samples)
        others = []
        if self.samples and backend.engine == "stemloop" and backend.kind == "local":
            held |= memory.sampler(own_base=memory.sharded)
            sampling = memory.sampling()
            if not memory.sharded:  # dropped before each update
                sampling["merged"] = held.pop("merged", 0)
            # Replies stay under way during an update only when sampling runs ahead.
            work = work | sampling if self.max_staleness else _largest(work, sampling)
        elif apart and backend.engine == "stemloop" and backend.colocate:
            work |= alone | {"runtime": 2 * runtime["runtime"]}  # neither process yields memory
        elif apart and backend.engine == "stemloop":
            others = [Role("sampler", apart, alone, size)]
        elif apart:
            share = backend.engine_memory * size
            others = [Role(backend.engine, apart, {"sampler": memory.server()} | runtime, share)]
            if backend.colocate:
                work |= {"runtime": 2 * runtime["runtime"]}
                name = f"learner, with {backend.engine} awake"
                others.append(Role(name, apart, held | {"sampler": share}, size))
        return [Role("learner", backend.workers, held | work, size), *others]

    def _teaching(self) -> Parts:
        """The teacher is whole, beside the first rank. Its pass needs less than the learner's."""
        if not self.teacher:
            return {}
        return {"teacher": replace(self.memory, shape=self.teacher, lora=None).copy}

    @property
    def excess(self) -> float:
        return sum(role.excess for role in self.roles)

    def fix(self) -> str:
        """Settings with which the estimate fits, or more GPUs, or both."""
        changes = self._search({"cpu_offload": True}) or self._search({"quantize": "4bit"})
        ways = [f"set {_spelled(changes)}"] if changes else []
        gentle: list[Json] = [{}, {"gradient_checkpointing": True}] if self.lora else []
        gentle = [own for own in gentle if self._with(own).excess]
        for own, times in ((own, 2**n) for own in gentle for n in range(1, 7)):
            ranks = min(self.backend.workers * times, 4096)
            if not self._with(own | {"workers": ranks}).excess:
                also = f" with {_spelled(own)}" if own else ""
                ways.append(f"give the learner {ranks} GPUs{also}")
                break
        return "; or ".join(ways) or "use a smaller model, shorter episodes, or larger GPUs"

    def _search(self, resort: Json) -> Json:
        """Take the mildest changes that help until it fits, then drop those it can do without."""
        taken: Json = {}
        for change in [*self._changes(resort)] * 2:  # one may open the way for an earlier one
            if self._excess_with(taken | change) < self._excess_with(taken):
                taken |= change
        if self._excess_with(taken):
            return {}
        for key in reversed(list(taken)):
            if not self._excess_with(rest := {k: v for k, v in taken.items() if k != key}):
                taken = rest
        return taken

    def _changes(self, resort: Json) -> Iterator[Json]:
        backend = self.backend
        yield {"gradient_checkpointing": True}
        yield from ({"token_budget": budget} for budget in (4096, 2048, 1024))
        yield from ({"cache_tokens": times * self.batch.longest} for times in (8, 4, 2))
        yield from ({"engine_memory": share / 20} for share in range(18, 1, -1))
        for times in (2, 4, 8):
            samplers = max(backend.samplers // times, 1)
            yield {"tensor_parallel": backend.tensor_parallel * times, "samplers": samplers}
        if self.lora:
            yield from (resort, {"rank": 16})

    def _excess_with(self, changes: Json) -> float:
        try:
            (changed := self._with(changes)).check()
        except (InputError, ValidationError):
            return float("inf")
        return changed.excess

    def _with(self, changes: Json) -> "Stage":
        own = {key: value for key, value in changes.items() if key != "rank"}
        lora = self.lora
        if lora and "rank" in changes:
            lora = lora.model_copy(update={"rank": changes["rank"]})
        return replace(self, backend=BackendConfig(**self.backend.model_dump() | own), lora=lora)


def _largest(*phases: Parts) -> Parts:
    return max(phases, key=lambda parts: sum(parts.values()))


def _spelled(changes: Json) -> str:
    return " ".join(
        f"{'lora' if key == 'rank' else 'backend'}.{key}={str(value).lower()}"
        for key, value in changes.items()
    )
