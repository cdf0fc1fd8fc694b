"""The JSON requests of the Tinker SDK, and the results of its futures.

Only types are checked here. Values are checked when the request runs, so that a bad request still
uses up its sequence number, and its error reaches the caller's future.
"""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from stemloop.records import Json
from stemloop.serving.openai_errors import to_api_error
from stemloop.workers.validation import Many

Count = Annotated[int, Field(ge=0, lt=2**63)]


class SessionRequest(BaseModel):
    session_id: str


class Lora(BaseModel):
    rank: int = 32
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True


class Optimizer(BaseModel):
    type: str = "adamw"


class NewModel(SessionRequest):
    model_seq_id: Count
    base_model: str | None = None
    optimizer_config: Optimizer | None = None


class CreateModel(NewModel):
    lora_config: Lora = Lora()


class LoadWeights(NewModel):
    path: str
    optimizer: bool = False


class ModelRequest(BaseModel):
    model_id: str


class NumberedRequest(ModelRequest):
    seq_id: int


class AdamParams(BaseModel):
    learning_rate: float | None = 1e-4
    beta1: float | None = 0.9
    beta2: float | None = 0.95
    eps: float | None = 1e-12
    weight_decay: float | None = 0.0
    grad_clip_norm: float | None = 0.0


class OptimStep(NumberedRequest):
    adam_params: AdamParams | None = None


class SaveWeights(NumberedRequest):
    path: str = ""
    overwrite: bool = False


class SaveForSampler(NumberedRequest):
    path: str | None = None
    sampling_session_seq_id: Count = 0
    kind: Literal["snapshot", "inflight"] = "snapshot"


class CreateSampler(SessionRequest):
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


class RetrieveFuture(BaseModel):
    request_id: str


class WeightsInfo(BaseModel):
    tinker_path: str


Result = Json | bytes  # what a request's future holds: JSON, or serialized protobuf


def error_result(error: Exception) -> Json:
    """An error is sent with status 200, because on a 5xx the SDK polls forever."""
    problem = to_api_error(error)
    category = "user" if problem.status < 500 else "server"
    return {"error": problem.body["error"]["message"], "category": category}


def result_or_error(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except Exception as error:
        return error_result(error)
