import pytest
import torch

import d2l_parallel as dp


@pytest.mark.gpu
@torch.no_grad()
def test_resnet50_gives_torchvisions_outputs_from_its_weights():
    theirs = pytest.importorskip("torchvision").models.resnet50().cuda()
    ours = dp.course.resnet50().cuda()
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 224, 224, device="cuda")
    for training in (True, False):
        torch.testing.assert_close(ours.train(training)(images), theirs.train(training)(images))
