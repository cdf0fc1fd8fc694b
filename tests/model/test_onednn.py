import pytest
import torch
from support import operators

from stemloop.model.onednn import has_onednn, linear


@pytest.mark.skipif(not has_onednn(torch.zeros(1)), reason="no oneDNN on this processor")
@pytest.mark.parametrize("rows", [1, 37])
def test_onednn_equals_torchs_linear(rows):
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in ((rows, 16), (24, 16))]
    mix = torch.randn(rows, 24)
    results = [f(*inputs) for f in (linear, torch.nn.functional.linear)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad((y * mix).sum(), inputs) for y in results))
    assert "mkldnn::_linear_pointwise" in operators(lambda: linear(*inputs))
