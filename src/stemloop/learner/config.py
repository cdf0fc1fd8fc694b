"""The `algo` section: how `grpo` computes advantages and its loss."""

from typing import Any, Literal

from pydantic import Field, model_validator

from stemloop.config import Float, Int, Section

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "grpo": {"average": "reply", "clip_high": 0.2},
    "dr_grpo": {"scale": "none", "average": "constant", "clip_high": 0.2},
    "dapo": {"refill": 3, "mask_truncated": True, "overlong_share": 0.2},
    "gspo": {"objective": "gspo", "average": "reply", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"objective": "cispo", "clip_high": 4.0},
    "rloo": {"baseline": "others", "scale": "none", "average": "none", "clip_high": 0.2},
}


class AlgoConfig(Section):
    preset: Literal["default", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"] = "default"
    """Sets the other `algo` options as in a published algorithm. Options that you give win."""
    baseline: Literal["group", "others"] = "group"
    """Subtract the mean reward of the whole group, or of its other replies (leave-one-out)."""
    scale: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the standard deviation of the group's or the batch's rewards."""
    objective: Literal["ppo", "gspo", "cispo"] = "ppo"
    """ppo clips each token's ratio, gspo each reply's, and cispo caps it but keeps its gradient."""
    average: Literal["token", "reply", "constant", "none"] = "token"
    """What a reply's summed token loss is divided by.

    token: the step's mean reply length. reply: its own. constant: `max_new_tokens`. none: 1.
    """
    clip_low: Float = Field(default=0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: Float = Field(default=0.28, ge=0)
    """The probability ratio is clipped above at 1 + clip_high."""
    updates: Int = Field(default=1, ge=1)
    """Optimizer updates per batch. Clipping has an effect only from the second one on."""
    kl: Float = Field(default=0.0, ge=0)
    """Weight of the KL penalty towards the policy that the run started from."""
    entropy: Float = Field(default=0.0, ge=0)
    """Weight of the entropy bonus."""
    distill: Float = Field(default=1.0, gt=0)
    """With a `teacher`: the weight of (teacher - student log-prob) in each token's advantage."""
    correction: Literal["truncate", "mask", "none"] = "truncate"
    """Importance sampling: weight each token by its learner / sampler probability ratio.

    truncate caps the weight at `correction_cap`. mask drops tokens whose weight is out of range.
    """
    correction_cap: Float = Field(default=2.0, gt=1)
    """The largest importance weight. correction=mask keeps weights from 1 / cap to cap."""
    refill: Int = Field(default=0, ge=0)
    """Extra rounds of sampling per step, to replace groups whose rewards are all equal."""
    mask_truncated: bool = False
    """Don't train on replies that were cut off at `max_new_tokens`."""
    overlong_share: Float = Field(default=0.0, ge=0, le=1)
    """A length penalty grows from 0 to -1 over this last fraction of `max_new_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {**PRESETS.get(str(given.get("preset")), {}), **given}
