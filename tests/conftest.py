import functools
import os
import signal
import sys
from contextlib import ExitStack
from uuid import uuid4

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import pytest
import support
from huggingface_hub.constants import HF_HOME

from stemloop.errors import InputError
from stemloop.model.resolve import resolve_model

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """A judge keeps its verdicts in the user's cache folder. The hub's cache stays where it is."""
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / f"cache-{uuid4()}"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of some family."""

    @functools.cache
    def make(family="llama", seed=0, **changes):
        return support.save_tiny(tmp_path_factory.mktemp(family), family, seed, **changes)

    return make


@pytest.fixture
def gpu_stand_ins(monkeypatch):
    """For `as_on_a_gpu`: nothing is compiled or packed, and no earlier self-check counts."""
    monkeypatch.setattr("stemloop.model.layer_ops.compiled", lambda function: function)
    monkeypatch.setattr("stemloop.model.flex_attention.fused_attention", support.eager_attention)
    monkeypatch.setattr("stemloop.model.self_check._passed", {})
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)


@pytest.fixture(scope="session")
def smol():
    try:
        return str(resolve_model(support.SMOL).fetch_weights())
    except InputError as error:
        support.missing(str(error))


@pytest.fixture(scope="session")
def public():
    folder = support.ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        support.missing("the public data sets are not beside the checkout")
    return folder


@pytest.fixture
def job(tiny, tmp_path):
    """The options of a very small run."""
    prompts = [{"prompt": f"say {i}"} for i in range(11)]
    return {
        "model": tiny(),
        "env": support.noise,
        "data": support.write_jsonl(tmp_path / "train.jsonl", prompts[:8]),
        "eval_data": support.write_jsonl(tmp_path / "test.jsonl", prompts[8:]),
        "out": tmp_path / "run",
        "steps": 2,
        "prompts_per_step": 2,
        "group_size": 4,
        "max_new_tokens": 6,
        "lr": 1e-2,
        "backend.device": "cpu",
    }


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    """The URL of a real MLflow server. Tests that use it are marked `service`."""
    folder, port = tmp_path_factory.mktemp("mlflow"), support.free_port()
    options = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///mlflow.db"
    command = [sys.executable, "-m", "mlflow", "server", *options.split()]
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    url = f"http://127.0.0.1:{port}"
    with support.running(command, f"{url}/health", cwd=folder, env=variables):
        yield url


@pytest.fixture
def start(tiny):
    """Starts a real server in this process, and gives the real client for it."""
    import openai  # here, so that the GPU tests need neither it nor FastAPI

    from stemloop.serving.config import ServeConfig
    from stemloop.serving.serve import open_server

    with ExitStack() as stack:

        def make(**options):
            given = {"model": tiny(), "name": "m", "port": 0, "backend": {"device": "cpu"}}
            url = stack.enter_context(open_server(ServeConfig(**given | options)))["url"]
            key = options.get("api_key", "none")
            return stack.enter_context(
                openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
            )

        yield make
