"""What our loops and hooks ask of any Runner, ours or mmengine's."""

from mmengine.model import BaseModel, BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner

from .batches import batch_size_of


def bare_model(runner: Runner) -> BaseModel:
    """The model without distributed or test-time wrappers."""
    model = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    return model


def total_batch(runner: Runner) -> int:
    """Samples in one iteration, over all processes."""
    return runner.world_size * batch_size_of(runner.train_dataloader)


def recipe_batch(runner: Runner) -> int | None:
    return (runner.auto_scale_lr or {}).get("base_batch_size")
