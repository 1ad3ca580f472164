import pytest
import timm
import torch

from ..helpers import randomise


@pytest.fixture
def resnet(_isolated):
    """Return a tiny ResNet with random weights, which are also in resnet.pth."""
    model = randomise(timm.create_model("test_resnet", num_classes=7)).eval()
    torch.save(model.state_dict(), "resnet.pth")
    return model
