"""Run the SDK's `forward` and `forward_backward`, from protobuf request to protobuf response."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tinker.proto import tinker_public_pb2 as proto
from torch import Tensor

from stemloop.errors import InputError, unknown
from stemloop.learner.losses import RatioLoss
from stemloop.protocols import Loss
from stemloop.records import Datum
from stemloop.sessions.messages import ModelLimits
from stemloop.sessions.worker import SessionWorker

RATIO_INPUTS = ("target_tokens", "advantages", "logprobs")
LOSS_INPUTS = {
    "cross_entropy": ("target_tokens", "weights"),
    "importance_sampling": RATIO_INPUTS,
    "ppo": RATIO_INPUTS,
    "cispo": RATIO_INPUTS,
}
DEFAULT_THRESHOLDS = {"ppo": (0.8, 1.2), "cispo": (0.0, 4.0)}
THRESHOLDS = ("clip_low_threshold", "clip_high_threshold")
DTYPES = {proto.DTYPE_FLOAT32: "<f4", proto.DTYPE_INT64: "<i8", proto.DTYPE_INT32: "<i4"}


class SignedCrossEntropy:
    """Cross-entropy weighted by `advantage`, so that tokens of weight 0 still get log-probs."""

    needs_entropy = False

    def __call__(self, datum: Datum, logprobs: Tensor, entropy: Tensor) -> Tensor:
        return -(logprobs.new_tensor(datum.advantage) * logprobs).sum()


@dataclass(frozen=True)
class LabelledDatum(Datum):
    """A datum whose labels need not be the next input tokens: the SDK may pad them with 0."""

    labels: Sequence[int] = ()

    @property
    def label_tokens(self) -> Sequence[int]:
        return self.labels


def batch_settings(chunk: proto.ForwardBackwardRequest) -> tuple[str, bool, str]:
    """Return the settings that all chunks of one batch share."""
    return chunk.loss_fn, chunk.forward_only, str(sorted(_loss_config(chunk).items()))


def run_batch(worker: SessionWorker, chunks: Sequence[proto.ForwardBackwardRequest]) -> list[bytes]:
    """Run all chunks in one pass, and return a response for each. If one is bad, none runs."""
    first, limits = chunks[0], worker.model.limits
    loss = _parse_loss(first.loss_fn, _loss_config(first))
    protos = (datum for chunk in chunks for datum in chunk.data)
    data = [_parse_datum(each, first.loss_fn, limits, f"data.{i}") for i, each in enumerate(protos)]
    if first.forward_only:
        output = worker.learner.logprobs(data, 1.0)
    else:
        output = worker.add_gradient(data, loss)
    scores = [torch.tensor(row) for row in output.logprobs]
    losses = [float(loss(datum, row, row)) for datum, row in zip(data, scores, strict=True)]
    if first.forward_only and not math.isfinite(sum(losses)):
        raise InputError("the loss is not finite")
    rows, datum_losses, responses = iter(scores), iter(losses), []
    for chunk in chunks:
        metrics = {
            "loss:sum": sum(islice(datum_losses, len(chunk.data))),
            "flat_tokens:sum": output.flat_tokens if chunk is first else 0,
            "computed_tokens:sum": output.computed_tokens if chunk is first else 0,
        }
        responses.append(_to_response(list(islice(rows, len(chunk.data))), metrics))
    return responses


def _loss_config(chunk: proto.ForwardBackwardRequest) -> dict[str, float]:
    """A text value becomes NaN, which fails the checks: no loss here takes text."""
    newer = chunk.loss_fn_config_v2.items()
    return {
        **chunk.loss_fn_config,
        **{key: value.number if value.HasField("number") else math.nan for key, value in newer},
    }


def _parse_loss(name: str, config: dict[str, float]) -> Loss:
    if name not in LOSS_INPUTS:
        raise InputError(
            f"this server lacks the loss {name[:80]!r}; it has {', '.join(LOSS_INPUTS)}"
        )
    settings = dict(zip(THRESHOLDS, DEFAULT_THRESHOLDS.get(name, ()), strict=False))
    if extra := config.keys() - settings.keys():
        raise InputError(f"loss_fn_config of {name}: {unknown('key', min(extra)[:80], settings)}")
    low, high = ((settings | config).get(key, 1.0) for key in THRESHOLDS)
    if not 0 <= low <= 1 <= high:
        raise InputError(
            "the thresholds bound the ratio itself: 0 <= clip_low_threshold <= 1 <= "
            f"clip_high_threshold, not {low:g} and {high:g}"
        )
    return SignedCrossEntropy() if name == "cross_entropy" else RatioLoss(name, 1 - low, high - 1)


def _parse_datum(datum: proto.Datum, loss: str, limits: ModelLimits, where: str) -> Datum:
    if not all(chunk.HasField("encoded_text") for chunk in datum.model_input):
        raise InputError(f"{where}: only text can be given, not images or audio")
    packed = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    if not (inputs := _array(packed, "<i4", where).tolist()):
        raise InputError(f"{where}: model_input is empty")
    if set(datum.loss_fn_inputs) != set(names := LOSS_INPUTS[loss]):
        found = ", ".join(sorted(datum.loss_fn_inputs))[:200] or "nothing"
        raise InputError(f"{where}: {loss} takes {', '.join(names)}, and got {found}")
    targets, factors, *sampled = (
        _parse_tensor(datum.loss_fn_inputs[name], len(inputs), f"{where}.{name}") for name in names
    )
    if not isinstance(targets[0], int):
        raise InputError(f"{where}.target_tokens: must be integers")
    limits.check(inputs, f"{where}.model_input")
    limits.check(targets, f"{where}.target_tokens")
    tokens, weights = [*inputs, targets[-1]], [0.0] + [1.0] * len(inputs)
    return replace(LabelledDatum(tokens, weights, factors, *sampled), labels=[inputs[0], *targets])


def _parse_tensor(tensor: proto.Tensor, count: int, where: str) -> list[Any]:
    if len(tensor.shape) > 1 or tensor.HasField("sparse_csr") or tensor.dtype not in DTYPES:
        raise InputError(f"{where}: must be a flat, dense list, with one number for each token")
    values = _array(tensor.dense, DTYPES[tensor.dtype], where)
    if len(values) != count:
        raise InputError(f"{where}: has {len(values)} values for {count} tokens")
    if not np.isfinite(values).all():
        raise InputError(f"{where}: must be finite")
    return list(values.tolist())


def _array(packed: bytes, dtype: str, where: str) -> NDArray[Any]:
    if len(packed) % np.dtype(dtype).itemsize:
        raise InputError(f"{where}: {len(packed)} bytes are no whole number of values")
    return np.frombuffer(packed, dtype)


def _to_response(logprobs: list[Tensor], metrics: dict[str, float]) -> bytes:
    parts = [row.numpy().tobytes() for row in logprobs]
    offsets = np.cumsum([0, *map(len, parts)], dtype="<i8").tobytes()
    joined = proto.BatchedTensor(data=b"".join(parts), offsets=offsets, dtype=proto.DTYPE_FLOAT32)
    record = proto.ArrayRecord(fields={"logprobs": joined}, num_datums=len(parts))
    return proto.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", loss_fn_outputs=[record], metrics=metrics
    ).SerializeToString()
