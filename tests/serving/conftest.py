from contextlib import ExitStack

import openai
import pytest

from stemloop.serving.config import ServeConfig
from stemloop.serving.serve import serving


@pytest.fixture
def start(tiny):
    """Starts a real server in this process, and gives the real client for it."""
    with ExitStack() as stack:

        def make(**options):
            given = {"model": tiny(), "name": "m", "port": 0, "backend": {"device": "cpu"}}
            url = stack.enter_context(serving(ServeConfig(**given | options)))["url"]
            key = options.get("api_key", "none")
            return stack.enter_context(
                openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
            )

        yield make
