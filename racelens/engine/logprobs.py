"""From the last block's states to log probabilities, without holding a vocabulary's worth for each state."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from racelens.engine.limits import limits_for
from racelens.engine.session import Session
from racelens.errors import InputError


def logprobs_in_parts(
    session: Session, states: Float[Tensor, "state ..."], index: Int[np.ndarray, " use"]
) -> Iterator[tuple[Float[Tensor, "part vocab"], Int[np.ndarray, " chosen"], Int[np.ndarray, " chosen"]]]:
    """Unembed each state once, a few at a time: with each part come the uses that it serves, and their rows."""
    step = max(limits_for(states.device).logits // session.model.bridge.cfg.d_vocab, 32)
    order = np.argsort(index, kind="stable")
    starts = range(0, len(states), step)
    for start, chosen in zip(starts, np.split(order, np.searchsorted(index[order], starts[1:])), strict=True):
        logits = session.logits(states[start : start + step])
        yield logits.log_softmax(dim=-1, dtype=torch.float32), chosen, index[chosen] - start


def unsort(index: Int[np.ndarray, " use"]) -> Int[np.ndarray, " use"]:
    """Puts what was gathered from `logprobs_in_parts` back in the order of `index`."""
    return np.argsort(np.argsort(index, kind="stable"))


def finite(values: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    values = values.cpu().float()
    if not values.isfinite().all():
        raise InputError(
            "The model produced a non-finite value (NaN or infinity). Check your edits and adapter; "
            "if it is in float16, load it in bfloat16 or float32."
        )
    return values
