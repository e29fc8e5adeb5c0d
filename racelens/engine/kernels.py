"""Faster matrix products on x86 CPUs.

torch sends float32 linear layers to MKL, which is slow on AMD processors. Its oneDNN operator, the one that
torch.compile uses, does the same arithmetic. oneDNN rearranges a weight for every product, though, which with few
rows costs more than the product does.
"""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from racelens.engine.blocks import forward_replaced
from racelens.memory import free_bytes
from racelens.model import Model

_SMALLEST_WEIGHT = 2**16  # below this, a call's overhead outweighs its arithmetic
_FEW_ROWS, _SMALLEST_IMAGE = range(12, 65), 2**21  # where a convolution is the faster
_LANES = 16
_STEPS_TO_REPAY_PACKING = 32
_SMALL_COPY_BYTES = 2**30  # a larger copy of the weights must repay its memory too
_TYPICAL_BATCH = 256
_LARGEST_REUSED_BYTES = 2**25 - 2**16  # just under the most that malloc's mmap threshold can rise to


@contextmanager
def fast_linear_layers(model: Model, n_steps: int = 0) -> Iterator[None]:
    """Use oneDNN inside this block, with weights rearranged once if replies of `n_steps` tokens will repay it.

    The rearranged copies do not outlive the block, so they never go stale when a user changes a weight.
    """
    weights = _weights(model)
    size = sum(weight.nbytes for weight in weights.values())
    steps_needed = _STEPS_TO_REPAY_PACKING * (1 if size <= _SMALL_COPY_BYTES else 2)
    packs = n_steps >= steps_needed and 3 * size < free_bytes(torch.device("cpu"))
    if weights:
        _let_malloc_reuse_large_blocks()
    with ExitStack() as stack:
        for layer, weight in weights.items():
            used = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH) if packs else weight
            stack.enter_context(forward_replaced(layer, partial(_onednn_linear, used, layer.bias)))
        yield


def linear(weight: Tensor, bias: Tensor | None, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
    """The product that the engine would use for this weight."""
    return _onednn_linear(weight, bias, x) if _suits_onednn(weight) else functional.linear(x, weight, bias)


def _let_malloc_reuse_large_blocks() -> None:
    """glibc gives a chunk's activations back to the system, only to fault them in again for the next chunk.

    It stops, for the whole process, once it has seen a block as large freed. This one is never touched.
    """
    torch.empty(_LARGEST_REUSED_BYTES, dtype=torch.uint8, device="cpu")


def _weights(model: Model) -> dict[torch.nn.Linear | Conv1D, Float[Tensor, "d_out d_in"]]:
    # Quantised layers are subclasses, and offloaded ones have a forward of their own.
    weights = {
        layer: layer.weight.T if type(layer) is Conv1D else layer.weight
        for layer in model.modules
        if (type(layer) is torch.nn.Linear or type(layer) is Conv1D) and "forward" not in vars(layer)
    }
    return {layer: weight for layer, weight in weights.items() if _suits_onednn(weight)}


def _suits_onednn(weight: Tensor) -> bool:
    large = weight.is_cpu and weight.numel() >= _SMALLEST_WEIGHT
    allowed = bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return large and allowed and weight.dtype in _onednn_dtypes()


@cache
def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return ()
    return (
        (torch.float32, torch.bfloat16) if torch.ops.mkldnn._is_mkldnn_bf16_supported() else (torch.float32,)
    )


def _onednn_linear(
    weight: Tensor, bias: Tensor | None, x: Float[Tensor, "... d_in"]
) -> Float[Tensor, "... d_out"]:
    if bias is None and x.shape[:-1].numel() in _FEW_ROWS and _suits_convolution(weight):
        return _as_convolution(weight, x.flatten(0, -2)).unflatten(0, x.shape[:-1])
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits_convolution(weight: Tensor) -> bool:
    plain = not weight.is_mkldnn and weight.is_contiguous()
    return plain and weight.dtype == torch.bfloat16 and weight.numel() >= _SMALLEST_IMAGE


def _as_convolution(
    weight: Float[Tensor, "d_out d_in"], x: Float[Tensor, "row d_in"]
) -> Float[Tensor, "row d_out"]:
    """The weight as an image and the rows as 1×1 filters, so that it is the few rows that are rearranged."""
    image = weight[None, :, None].permute(0, 3, 1, 2)  # channels last, and so no copy
    filters = functional.pad(x, (0, 0, 0, -len(x) % _LANES))[:, :, None, None]
    return functional.conv2d(image, filters)[0, : len(x), :, 0].contiguous()
