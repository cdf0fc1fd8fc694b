"""forward and forward_backward: from the SDK's protobuf to a pass of the learner, and back."""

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
from stemloop.sessions.protocol import Limits
from stemloop.sessions.state import Trainee

RATIO_INPUTS = ("target_tokens", "advantages", "logprobs")
INPUTS = {
    "cross_entropy": ("target_tokens", "weights"),
    "importance_sampling": RATIO_INPUTS,
    "ppo": RATIO_INPUTS,
    "cispo": RATIO_INPUTS,
}
CLIPS = {"ppo": (0.8, 1.2), "cispo": (0.0, 4.0)}
THRESHOLDS = ("clip_low_threshold", "clip_high_threshold")
DTYPES = {proto.DTYPE_FLOAT32: "<f4", proto.DTYPE_INT64: "<i8", proto.DTYPE_INT32: "<i4"}


class SignedCrossEntropy:
    """Reads its weights from `advantage`, so that tokens of weight 0 get log-probs too."""

    needs_entropy = False

    def __call__(self, datum: Datum, logprobs: Tensor, entropy: Tensor) -> Tensor:
        return -(logprobs.new_tensor(datum.advantage) * logprobs).sum()


@dataclass(frozen=True)
class Relabelled(Datum):
    """Its targets need not be the next inputs, as when a prompt's are padded with 0."""

    labels: Sequence[int] = ()

    @property
    def label_tokens(self) -> Sequence[int]:
        return self.labels


def settings_of(chunk: proto.ForwardBackwardRequest) -> tuple[str, bool, str]:
    """What the chunks of one batch have in common."""
    return chunk.loss_fn, chunk.forward_only, str(sorted(_config(chunk).items()))


def run_batch(trainee: Trainee, chunks: Sequence[proto.ForwardBackwardRequest]) -> list[bytes]:
    """One pass over all chunks, with an answer for each. If any is bad, none is applied."""
    first, limits = chunks[0], trainee.host.limits
    loss = _loss(first.loss_fn, _config(first))
    given = (datum for chunk in chunks for datum in chunk.data)
    data = [_datum(each, first.loss_fn, limits, f"data.{i}") for i, each in enumerate(given)]
    if first.forward_only:
        done = trainee.learner.logprobs(data, 1.0)
    else:
        done = trainee.add_gradient(data, loss)
    scores = [torch.tensor(own) for own in done.logprobs]
    losses = [float(loss(datum, own, own)) for datum, own in zip(data, scores, strict=True)]
    if first.forward_only and not math.isfinite(sum(losses)):
        raise InputError("the loss is not finite")
    rows, shares, answers = iter(scores), iter(losses), []
    for chunk in chunks:
        metrics = {
            "loss:sum": sum(islice(shares, len(chunk.data))),
            "flat_tokens:sum": done.flat_tokens if chunk is first else 0,
            "computed_tokens:sum": done.computed_tokens if chunk is first else 0,
        }
        answers.append(_answer(list(islice(rows, len(chunk.data))), metrics))
    return answers


def _config(chunk: proto.ForwardBackwardRequest) -> dict[str, float]:
    """Text, which no loss here takes, reads as NaN."""
    newer = chunk.loss_fn_config_v2.items()
    return {
        **chunk.loss_fn_config,
        **{key: value.number if value.HasField("number") else math.nan for key, value in newer},
    }


def _loss(name: str, config: dict[str, float]) -> Loss:
    if name not in INPUTS:
        raise InputError(f"this server lacks the loss {name[:80]!r}; it has {', '.join(INPUTS)}")
    settings = dict(zip(THRESHOLDS, CLIPS.get(name, ()), strict=False))
    if odd := config.keys() - settings.keys():
        raise InputError(f"loss_fn_config of {name}: {unknown('key', min(odd)[:80], settings)}")
    low, high = ((settings | config).get(key, 1.0) for key in THRESHOLDS)
    if not 0 <= low <= 1 <= high:
        raise InputError(
            "the thresholds bound the ratio itself: 0 <= clip_low_threshold <= 1 <= "
            f"clip_high_threshold, not {low:g} and {high:g}"
        )
    return SignedCrossEntropy() if name == "cross_entropy" else RatioLoss(name, 1 - low, high - 1)


def _datum(given: proto.Datum, loss: str, limits: Limits, where: str) -> Datum:
    if not all(chunk.HasField("encoded_text") for chunk in given.model_input):
        raise InputError(f"{where}: only text can be given, not images or audio")
    packed = b"".join(chunk.encoded_text.tokens for chunk in given.model_input)
    if not (inputs := _array(packed, "<i4", where).tolist()):
        raise InputError(f"{where}: model_input is empty")
    if set(given.loss_fn_inputs) != set(names := INPUTS[loss]):
        found = ", ".join(sorted(given.loss_fn_inputs))[:200] or "nothing"
        raise InputError(f"{where}: {loss} takes {', '.join(names)}, and got {found}")
    targets, factors, *sampled = (
        _values(given.loss_fn_inputs[name], len(inputs), f"{where}.{name}") for name in names
    )
    if not isinstance(targets[0], int):
        raise InputError(f"{where}.target_tokens: must be integers")
    limits.check(inputs, f"{where}.model_input")
    limits.check(targets, f"{where}.target_tokens")
    tokens, weights = [*inputs, targets[-1]], [0.0] + [1.0] * len(inputs)
    return replace(Relabelled(tokens, weights, factors, *sampled), labels=[inputs[0], *targets])


def _values(tensor: proto.Tensor, count: int, where: str) -> list[Any]:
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


def _answer(logprobs: list[Tensor], metrics: dict[str, float]) -> bytes:
    parts = [own.numpy().tobytes() for own in logprobs]
    offsets = np.cumsum([0, *map(len, parts)], dtype="<i8").tobytes()
    joined = proto.BatchedTensor(data=b"".join(parts), offsets=offsets, dtype=proto.DTYPE_FLOAT32)
    record = proto.ArrayRecord(fields={"logprobs": joined}, num_datums=len(parts))
    return proto.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", loss_fn_outputs=[record], metrics=metrics
    ).SerializeToString()
