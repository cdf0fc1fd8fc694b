"""The options of rollout servers, which are part of the `backend` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stemloop.config import Float, Int, Location, Section

KEY_VARIABLE = "STEMLOOP_ENGINE_KEY"
_SET_BY_US = ("--host", "--port", "--api-key", "--admin-api-key")


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


class EngineOptions(Section):
    engine: Literal["stemloop", "vllm", "sglang"] = "stemloop"
    """What samples the rollouts."""
    engine_urls: list[str] = []
    """Servers that already run, whose key is $STEMLOOP_ENGINE_KEY. Default: start `samplers`."""
    engine_python: Location | None = None
    """The Python of the environment that has vLLM or SGLang."""
    engine_args: list[Annotated[str, BeforeValidator(_number_as_text)]] = []
    """Further arguments for a server that is started."""
    engine_memory: Float = Field(default=0.85, gt=0, lt=1)
    """The share of each of its GPUs that such a server takes."""
    tensor_parallel: Int = Field(default=1, ge=1)
    """GPUs for each such server."""
    engine_tolerance: Float = Field(default=0.1, gt=0)
    """The most that a server's log-probs may differ from the learner's, on average."""

    @field_validator("engine_urls")
    @classmethod
    def _plain_addresses(cls, urls: list[str]) -> list[str]:
        if any("@" in url for url in urls):
            raise ValueError(f"the key goes in ${KEY_VARIABLE}, not in an address")
        address = r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?"
        if not all(re.fullmatch(address, url) for url in urls):
            raise ValueError("each should look like http://HOST:PORT")
        if len(set(urls)) < len(urls):
            raise ValueError("a server is named twice")
        return urls

    @field_validator("engine_args")
    @classmethod
    def _not_ours(cls, arguments: list[str]) -> list[str]:
        for argument in arguments:
            if (flag := argument.partition("=")[0].replace("_", "-")) in _SET_BY_US:
                raise ValueError(f"leave out {flag}: each server gets its own address and key")
        return arguments

    @model_validator(mode="after")
    def _servers_are_attached_or_started(self) -> Self:
        started = self.engine_python or self.engine_args
        if self.engine == "stemloop" and (started or self.engine_urls):
            raise ValueError("engine_urls, _python and _args need engine=vllm or sglang")
        if started and self.engine_urls:
            raise ValueError("engine_urls already run: leave out engine_python and engine_args")
        return self
