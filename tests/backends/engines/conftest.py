import shlex
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest
import support
import torch
from backends.engines import standin

from stemloop.backends.engines import commands
from stemloop.backends.engines.sampler import EngineSampler
from stemloop.learner.learner import LocalLearner
from stemloop.model.config import BackendConfig
from stemloop.model.resolve import resolve_model
from stemloop.records import Datum


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def opinionated(tmp_path_factory):
    """A tiny model whose generation config would bias the samples."""
    folder = tmp_path_factory.mktemp("opinionated")
    support.save_tiny(folder, "llama")
    own = '{"do_sample": true, "temperature": 0.3, "top_k": 2, "repetition_penalty": 1.1}'
    (folder / "generation_config.json").write_text(own)
    return str(folder)


@pytest.fixture(scope="session")
def engine_python(tmp_path_factory):
    """Stands for the Python of an environment that has both engines."""
    script = tmp_path_factory.mktemp("bin") / "python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, standin.__file__])} "$@"\n')
    script.chmod(0o755)
    return str(script)


class Rig:
    """Stand-ins, and a sampler and a learner on them."""

    def __init__(self, stack, engine, model, folder):
        self.stack, self.engine, self.model, self.folder = stack, engine, model, Path(folder)

    def replica(self, rank=4, colocate=False, args=(), model=None, **variables):
        """With the arguments of a started server, but with the model's own sampling defaults."""
        own = "--generation-config=auto" if self.engine == "vllm" else "--sampling-defaults=model"
        config = BackendConfig(
            engine=self.engine,
            engine_python=sys.executable,
            engine_args=[own, *args],
            colocate=colocate,
        )
        argv = commands.build_arguments(config, model or self.model, rank, variables.get("key", ""))
        variables = commands.build_env(config, rank, None, variables.get("key", "")) | variables
        return self.stack.enter_context(closing(standin.InProcess(argv, variables)))

    def open(self, replicas, rank=4, **options):
        """`rank` None samples without a learner."""
        self.policy = support.policy_of(self.model, rank or 0, prefix_tree=False)
        self.learner = LocalLearner(self.policy)
        config = BackendConfig(**{"engine": self.engine, "timeout": 120} | options)
        learner = None if rank is None else self.learner
        sampler = EngineSampler(
            config, replicas, resolve_model(self.model), learner, rank, self.folder
        )
        self.sampler = self.stack.enter_context(closing(sampler))
        if learner:
            self.load(0)
        return sampler

    def load(self, version):
        self.sampler.load(replace(self.learner.snapshot(), version=version, tensors=None))

    def update(self, version, size=0.1):
        """Move each trained tensor by a share of its own spread, and load the result."""
        generator = torch.Generator().manual_seed(version)
        for tensor in self.policy.trained_parameters().values():
            noise = torch.randn(tensor.shape, generator=generator).to(tensor)
            tensor.data += size * tensor.data.std() * noise
        self.load(version)

    def send(self, prompts, params):
        outcomes = [self.sampler.submit(p, 2**64 - 1 - i, params) for i, p in enumerate(prompts)]
        assert self.sampler.step() and not self.sampler.step()
        return outcomes

    def sample(self, prompts, params):
        return [outcome.result(300) for outcome in self.send(prompts, params)]

    def gaps(self, turn, temperature=1.0):
        """For each token, how far the server's log-prob is from the learner's of now."""
        (own,) = self.learner.logprobs([Datum.of(turn)], temperature).logprobs
        return [abs(a - b) for a, b in zip(own, turn.logprobs, strict=True)]


@pytest.fixture
def rig(engine, opinionated, tmp_path):
    with ExitStack() as stack:
        yield Rig(stack, engine, opinionated, tmp_path / "weights")
