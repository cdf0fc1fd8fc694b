"""The options of `curate`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from stemloop.config import Float, Int, Location, Locations, Section
from stemloop.envs.config import EnvConfig


class JudgeConfig(Section):
    rubric: str | None = None
    """A description of a good conversation, for an LLM judge to score by. Turns the judge on."""
    model: str | None = None
    """The name of the judge's model."""
    base_url: str | None = None
    """The judge's OpenAI-compatible endpoint. Its API key is read from $JUDGE_API_KEY."""
    min_score: Float = Field(default=0.7, ge=0, le=1)
    """Conversations that the judge scores below this, from 0 to 1, are dropped."""
    concurrency: Int = Field(default=16, ge=1, le=256)
    """The maximum number of concurrent requests to the judge."""
    cache: Location | None = None
    """The folder that caches the judge's scores between runs. Default: ~/.cache/stemloop/judge."""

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
    """Evaluation sets to decontaminate against. Rows similar to their prompts are dropped."""
    holdout: Float = Field(default=0.1, ge=0, lt=1)
    """The fraction of clusters (groups of paraphrases) that go to the test set."""
    min_feedback: Float = 0.5
    """The lowest user rating that counts as good. Required if any rating is above 1."""
    min_scores: dict[str, Float] = {}
    """The lowest acceptable value of other scores, by name, as in {helpfulness: 3}."""
    unrated: Literal["keep", "drop", "trust"] = "keep"
    """What to do with unrated replies. trust keeps them, and uses their tool calls as labels."""
    follow_ups: bool | None = None
    """Make a task of every reply. Default: yes, unless the whole conversation has one label."""
    duplicate_similarity: Float = Field(default=0.8, ge=0.5, le=1)
    """The Jaccard similarity of requests and of replies that makes a near duplicate. 1 is off."""
    paraphrase_similarity: Float = Field(default=0.6, ge=0.4, le=1)
    """The Jaccard similarity at which requests share a cluster, or match an evaluation set."""
    limit: Int | None = Field(default=None, ge=1)
    """Keep at most this many conversations, chosen for diversity."""
    redact: bool = True
    """Replace secrets and PII (e-mail addresses; phone, card, bank, social security numbers)."""
    public: list[str] | None = None
    """Contacts not to redact. Default: those that many replies give as the company's own."""
    presidio: str | None = None
    """A spaCy pipeline, such as en_core_web_lg, for Presidio to redact people's names too."""
    originals: bool = True
    """Save redacted values in OUT.originals, so that a task's tools can still look them up."""
    judge: JudgeConfig = JudgeConfig()

    @model_validator(mode="after")
    def _redacts(self) -> Self:
        if self.presidio and not self.redact:
            raise ValueError("presidio is part of redaction, which is turned off")
        return self
