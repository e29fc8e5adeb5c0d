"""The faster CPU products against torch's own."""

import numpy as np
import pytest
import torch

import racelens as rl
from racelens.engine import jobs, kernels
from racelens.engine.requests import Options, Reply, Request
from tests import reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [(1, 1), (1, 8), (3, 7), (32,), (2, 4, 8), (65, 1), (41, 11)])
@pytest.mark.parametrize("layout", ["plain", "biased", "transposed"])
def test_a_product_of_any_shape_equals_the_one_in_double_precision(dtype, rows, layout):
    torch.manual_seed(0)
    weight = torch.randn(256, 300).to(dtype).T if layout == "transposed" else torch.randn(300, 256).to(dtype)
    bias, x = torch.randn(300).to(dtype), torch.randn(*rows, 256).to(dtype)
    ours = kernels.linear(weight, bias if layout == "biased" else None, x)
    expected = x.double() @ weight.double().T + bias.double() * (layout == "biased")
    assert ours.dtype == dtype
    assert ours.is_contiguous()
    torch.testing.assert_close(ours.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("n_tokens", [2, kernels._STEPS_TO_REPAY_PACKING])
def test_the_faster_linear_layers_see_a_changed_weight(tiny_folder, family, dtype, n_tokens):
    model = rl.load(
        tiny_folder(family, hidden_size=256, intermediate_size=256, initializer_range=0.05), dtype=dtype
    )
    prompt = tuple(range(5, 17))
    request = Request(prompt, options=Options(((8,),)), reply=Reply(n_tokens))
    before = jobs.run(model, [request])[0].options[0]
    model.bridge.blocks[1].mlp.out.original_component.weight.data.mul_(-8)
    after = jobs.run(model, [request])[0].options[0]
    expected = reference.token_logprobs(model, list(prompt), [8]).float()
    np.testing.assert_allclose(after, expected, atol=1e-4 if dtype == "float32" else 0.06)
    assert abs(after - before) > 0.12
    assert not any("forward" in vars(module) for module in model.modules)
