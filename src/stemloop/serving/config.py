"""The options of `serve`."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from stemloop.config import Float, Int, Location, Section
from stemloop.errors import InputError
from stemloop.model.config import ModelOptions


class SamplingSettings(Section):
    """The settings that a version of the registry was tested with."""

    model_config = ConfigDict(extra="ignore")

    temperature: Float | None = Field(default=None, ge=0)
    max_new_tokens: Int | None = Field(default=None, ge=1)
    template_args: dict[str, Any] = {}
    precision: Literal["auto", "float32", "bfloat16", "4bit"] = "auto"

    @classmethod
    def of(cls, reference: str, version: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(version.get("sampling") or {})
        except ValidationError as failure:
            error = failure.errors()[0]
            where = ".".join(map(str, ["sampling", *error["loc"]]))
            raise InputError(f"{reference} is damaged: {where}: {error['msg']}") from failure


class ServeConfig(ModelOptions):
    model: Location
    """The model. A registry alias, such as support@prod, is followed as it moves."""
    name: str | None = Field(default=None, min_length=1)
    """Another name that requests may give as `model`, such as that of the model being replaced."""
    temperature: Float | None = Field(default=None, ge=0)
    """For requests that give none. Default: what the version was tested with, else 1."""
    max_new_tokens: Int | None = Field(default=None, ge=1)
    """For requests that give no `max_tokens`. Default: what the version was tested with."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs an API key."""
    port: Int = Field(default=8000, ge=0, le=65535)
    """0 takes a free one."""
    api_key: str | None = Field(default=None, min_length=1, repr=False)
    """The key that clients must send. Default: $STEMLOOP_API_KEY, which `ps` does not show."""
    record: Location | None = None
    """A file to append traces, feedback and OTLP spans to."""
    max_context: Int | None = Field(default=None, ge=2)
    """Most tokens in a prompt and its reply. Default: the model's context."""
    max_body_bytes: Int = Field(default=2**23, ge=1024)
    """Larger requests get 413."""
    max_queue: Int = Field(default=256, ge=1)
    """Most replies waiting or under way. Further requests get 429."""
    train: bool = False
    """Also offer training sessions, to `stemloop.connect` and to the Tinker SDK."""
    checkpoints: Location = "runs/sessions"
    """The folder for what sessions save."""
    max_sessions: Int = Field(default=16, ge=1)
    """Most sessions open at once."""
    session_idle: Float = Field(default=1800, gt=0)
    """Seconds without a request after which a session is saved, if it needs it, and closed."""

    def with_defaults(self, tested: SamplingSettings) -> Self:
        """These options, with the tested settings in place of those that were not given."""
        changes = tested.model_dump(include={"temperature", "max_new_tokens"})
        changes = {key: value for key, value in changes.items() if getattr(self, key) is None}
        changes["template_args"] = tested.template_args | self.template_args
        if not {"dtype", "quantize"} & self.backend.model_fields_set:
            option = "quantize" if tested.precision == "4bit" else "dtype"
            changes["backend"] = self.backend.model_copy(update={option: tested.precision})
        return self.model_copy(update=changes)

    @property
    def sampling(self) -> SamplingSettings:
        own = self.model_dump(include={"temperature", "max_new_tokens", "template_args"})
        return SamplingSettings.model_validate(own | {"precision": self.backend.precision})
