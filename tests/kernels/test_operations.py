import pytest
import torch

from d2l_parallel import kernels


@pytest.mark.parametrize("variant", kernels.mat_add.variants)
def test_mat_add(device, variant):
    for shape in [(0, 3), (1, 1), (37, 41), (2, 1500)]:
        a, b = torch.randn(shape, device=device), torch.randn(shape[::-1], device=device).T
        assert torch.equal(kernels.mat_add(a, b, variant=variant), a + b)
        assert torch.equal(kernels.mat_add(a, a, variant=variant), a + a)
