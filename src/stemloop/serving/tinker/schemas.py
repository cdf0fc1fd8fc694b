"""The SDK's JSON requests.

Only types are checked here. Values are checked as part of the work, so that a bad request still
uses up its number, and its error reaches the future that the caller holds.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from stemloop.records import Json
from stemloop.workers.messages import Many

Count = Annotated[int, Field(ge=0, lt=2**63)]


class InSession(BaseModel):
    session_id: str


class Lora(BaseModel):
    rank: int = 32
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True


class Optimizer(BaseModel):
    type: str = "adamw"


class NewModel(InSession):
    model_seq_id: Count
    base_model: str | None = None
    optimizer_config: Optimizer | None = None


class CreateModel(NewModel):
    lora_config: Lora = Lora()


class LoadWeights(NewModel):
    path: str
    optimizer: bool = False


class OfModel(BaseModel):
    model_id: str


class Numbered(OfModel):
    seq_id: int


class AdamParams(BaseModel):
    learning_rate: float | None = 1e-4
    beta1: float | None = 0.9
    beta2: float | None = 0.95
    eps: float | None = 1e-12
    weight_decay: float | None = 0.0
    grad_clip_norm: float | None = 0.0


class OptimStep(Numbered):
    adam_params: AdamParams | None = None


class SaveWeights(Numbered):
    path: str = ""
    overwrite: bool = False


class SaveForSampler(Numbered):
    path: str | None = None
    sampling_session_seq_id: Count = 0
    kind: Literal["snapshot", "inflight"] = "snapshot"


class CreateSampler(InSession):
    sampling_session_seq_id: Count
    base_model: str | None = None
    model_path: str | None = None


class Chunk(BaseModel):
    type: str = "encoded_text"
    tokens: Many[int] = []


class ModelInput(BaseModel):
    chunks: Many[Chunk]


class SamplingParams(BaseModel):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | Many[str] | Many[int] | None = None
    temperature: float | None = 1.0
    top_k: int = -1
    top_p: float | None = 1.0


class Sample(BaseModel):
    sampling_session_id: str
    seq_id: Count
    prompt: ModelInput
    sampling_params: SamplingParams = SamplingParams()
    num_samples: int = 1
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: int | None = None
    topk_sample_logprobs: int = 0
    topk_prompt_logprobs: int = 0
    prompt_alt_tokens_k: int = 0
    target_prompt_logprobs: Json | None = None


class Retrieve(BaseModel):
    request_id: str


class OfWeights(BaseModel):
    tinker_path: str
