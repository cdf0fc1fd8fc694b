"""The options of `serve`."""

from pydantic import Field

from stemloop.config.base import Float, Int, Place
from stemloop.config.common import ModelOptions


class ServeConfig(ModelOptions):
    model: Place
    """The model. A registry alias, such as support@prod, is followed as it moves."""
    name: str | None = Field(default=None, min_length=1)
    """Another name that requests may give as `model`, such as that of the model being replaced."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs an API key."""
    port: Int = Field(default=8000, ge=0, le=65535)
    """0 takes a free one."""
    api_key: str | None = Field(default=None, min_length=1, repr=False)
    """The key that clients must send. Default: $STEMLOOP_API_KEY, which `ps` does not show."""
    record: Place | None = None
    """A file to append traces, feedback and OTLP spans to."""
    max_context: Int | None = Field(default=None, ge=2)
    """Most tokens in a prompt and its reply. Default: the model's context."""
    max_body_bytes: Int = Field(default=2**23, ge=1024)
    """Larger requests get 413."""
    max_queue: Int = Field(default=256, ge=1)
    """Most replies waiting or under way. Further requests get 429."""
    train: bool = False
    """Also offer training sessions, to `stemloop.connect` and to the Tinker SDK."""
    checkpoints: Place = "runs/sessions"
    """The folder for what sessions save."""
    max_sessions: Int = Field(default=16, ge=1)
    """Most sessions open at once."""
    session_idle: Float = Field(default=1800, gt=0)
    """Seconds without a request after which a session is saved, if it needs it, and closed."""
