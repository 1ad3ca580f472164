"""A toy task that trains in milliseconds and uses every source of randomness."""

import random
import uuid

import numpy as np
import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from mmengine.registry import DATASETS, METRICS, MODELS, OPTIM_WRAPPERS
from torch import nn

from mmscformer import load_config


@DATASETS.register_module()
class ToyData:
    loaded = 0

    def __init__(self, size=12, noise=0.1, classes=("low", "high"), ballast=0):
        self.size, self.noise = size, noise
        self.ballast = dict(ballast="x" * ballast) if ballast else {}  # Fills a worker's pipe.
        self.metainfo = dict(classes=classes, palette=np.array([[0, 0, 0], [9, 9, 9]]))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        ToyData.loaded += 1
        jitter = random.random() + np.random.rand() + torch.rand(()).item()
        return dict(
            inputs=torch.arange(4.0).add(index).sin() + self.noise * jitter,
            target=index % 2,
            **self.ballast,
        )


@MODELS.register_module()
class ToyModel(BaseModel):
    def __init__(self, dropout=0.2, norm=True, outputs=2, init_cfg=None):
        super().__init__(init_cfg=init_cfg)
        norm = nn.BatchNorm1d(6) if norm else nn.Identity()
        self.backbone = nn.Sequential(nn.Linear(4, 6), norm, nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(6, outputs)

    def forward(self, inputs, target, mode, ballast=None):
        logits = self.head(self.backbone(inputs))
        if mode == "loss":
            return dict(loss_cls=nn.functional.cross_entropy(logits, target))
        return [dict(logit=row[0].item()) for row in logits]


@METRICS.register_module()
class ToyMetric(BaseMetric):
    """The mean logit, and an 'acc' that is looked up in ``scores`` by iteration."""

    def __init__(self, scores=None, prefix=""):
        super().__init__(prefix=prefix)
        self.scores = dict(scores or ())

    def process(self, data_batch, data_samples):
        self.results.extend(sample["logit"] for sample in data_samples)

    def compute_metrics(self, results):
        done = MessageHub.get_current_instance().get_info("iter", 0) + 1
        return dict(logit=np.mean(results), acc=np.float32(self.scores.get(done, 0)))


@OPTIM_WRAPPERS.register_module()
class CpuScalerWrapper(OptimWrapper):
    """AmpOptimWrapper's use of the loss scaler, which that class allows on a GPU only."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.loss_scaler = torch.amp.GradScaler("cpu")

    def backward(self, loss):
        super().backward(self.loss_scaler.scale(loss))

    def step(self):
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()


def toy_config(loop="iter", options=None, faults=()):
    """Twelve steps in either loop, with an EMA, saving and validating after every third."""

    def loader(sampler, **dataset):
        return dict(
            batch_size=4,
            dataset=dict(type="ToyData", **dataset),
            sampler=sampler,
            collate_fn=dict(type="default_collate"),
        )

    by_epoch = loop == "epoch"
    in_order = dict(type="DefaultSampler", shuffle=False)
    cfg = dict(
        custom_imports=dict(imports=["tests.engine.toy", "tests.engine.faults"]),
        default_scope="mmengine",
        work_dir="run",
        experiment_name=uuid.uuid4().hex,  # Or stock Runners of one second share a message hub.
        model=dict(type="ToyModel"),
        train_dataloader=loader(
            dict(type="InfiniteSampler" if loop == "iter" else "DefaultSampler")
        ),
        val_dataloader=loader(in_order, noise=0),
        test_dataloader=loader(in_order, noise=0),
        val_evaluator=dict(type="ToyMetric"),
        test_evaluator=dict(type="ToyMetric"),
        train_cfg=dict(by_epoch=True, max_epochs=4)
        if by_epoch
        else dict(type="IterBasedTrainLoop", max_iters=12, val_interval=3),
        val_cfg={},
        test_cfg={},
        optim_wrapper=dict(optimizer=dict(type="AdamW", lr=0.05)),
        param_scheduler=[
            dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=5),
            dict(type="MultiStepLR", by_epoch=by_epoch, milestones=[2, 3] if by_epoch else [6, 9]),
        ],
        default_hooks=dict(
            checkpoint=dict(type="CheckpointHook", by_epoch=by_epoch, interval=1 if by_epoch else 3)
        ),
        custom_hooks=[dict(type="EMAHook", momentum=0.3, update_buffers=True), *faults],
        log_processor=dict(by_epoch=by_epoch),
        env_cfg=dict(mp_cfg=dict(mp_start_method="fork")),
        randomness=dict(seed=3),
    )
    return load_config(Config(cfg, format_python_code=False), options)
