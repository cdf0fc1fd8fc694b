"""The options of `curate`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from stemloop.config import Float, Int, Location, Locations, Section
from stemloop.envs.config import EnvConfig


class JudgeConfig(Section):
    rubric: str | None = None
    """What a good conversation is like. Giving it turns the judge on."""
    model: str | None = None
    """The judge's model."""
    base_url: str | None = None
    """Its OpenAI-compatible endpoint. The key is $JUDGE_API_KEY."""
    min_score: Float = Field(default=0.7, ge=0, le=1)
    """The lowest verdict to keep."""
    concurrency: Int = Field(default=16, ge=1, le=256)
    """Most requests at once."""
    cache: Location | None = None
    """The folder that keeps verdicts for later rounds. Default: ~/.cache/stemloop/judge."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        needed = [self.rubric, self.model, self.base_url]
        if any(needed) and not all(needed):
            raise ValueError("needs all of rubric, model and base_url")
        return self


class CurateConfig(EnvConfig):
    out: Location
    """The folder to write or replace."""
    exclude: Locations = []
    """Evaluation sets. Nothing near one of their prompts is kept."""
    holdout: Float = Field(default=0.1, ge=0, lt=1)
    """The share of clusters that are held out."""
    min_feedback: Float = 0.5
    """The lowest `scores.feedback` that is good. It must be given if any is above 1."""
    min_scores: dict[str, Float] = {}
    """The lowest value to keep of other scores, by name."""
    unrated: Literal["keep", "drop", "trust"] = "keep"
    """Replies with no feedback or grade. trust also makes their calls the labels of tasks."""
    follow_ups: bool | None = None
    """Make a task of every reply. Default: yes, unless the whole conversation has one label."""
    duplicate_similarity: Float = Field(default=0.8, ge=0.5, le=1)
    """How alike both requests and replies must be for a near duplicate. 1 keeps them all."""
    paraphrase_similarity: Float = Field(default=0.6, ge=0.4, le=1)
    """How alike two requests must be to share a cluster, or to count as near an evaluation set."""
    limit: Int | None = Field(default=None, ge=1)
    """Keep at most N conversations, chosen to be unlike one another."""
    redact: bool = True
    """Replace e-mail addresses, phone, card, bank and social security numbers, and secrets."""
    public: list[str] | None = None
    """Addresses and numbers that stay. Default: those that many replies give as the company's."""
    presidio: str | None = None
    """A spaCy pipeline, such as en_core_web_lg, with which Presidio finds people's names too."""
    originals: bool = True
    """Keep the real values of tasks with tools in OUT.originals, so that lookups still work."""
    judge: JudgeConfig = JudgeConfig()

    @model_validator(mode="after")
    def _redacts(self) -> Self:
        if self.presidio and not self.redact:
            raise ValueError("presidio is part of redaction, which is turned off")
        return self
