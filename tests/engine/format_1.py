"""The run behind tests/data/format_1.pth, which was stopped after 4 of its 6 iterations.

format_1_end.pth holds the EMA weights that the same run reaches uninterrupted.
"""

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS

from mmscformer import SCFormer

from .toy import toy_config


@MODELS.register_module()
class Format1Model(BaseModel):
    def __init__(self):
        super().__init__()
        arch = dict(
            channels=(4, 4, 4, 4),
            depths=(2, 1, 1, 1),
            expansions=(1, 1, 1, 1),
            depthwise_ffn_stages=1,
            num_heads=(1, 1, 1, 1),
        )
        self.backbone = SCFormer(arch, in_channels=1, out_indices=(1,))

    def forward(self, inputs, target, mode):
        images = (inputs[:, None, :, None] * torch.arange(64.0)).sin().view(-1, 1, 16, 16)
        logits = self.backbone(images)[0].mean((2, 3))
        return dict(loss=torch.nn.functional.cross_entropy(logits, target))


def format_1_config(faults=()):
    options = {
        "model.type": "Format1Model",
        "train_cfg": dict(max_epochs=2, val_begin=9),
        "optim_wrapper.optimizer": dict(type="SGD", lr=0.05, momentum=0.9),
    }
    return toy_config("epoch", options, faults)
