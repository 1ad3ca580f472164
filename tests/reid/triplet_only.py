from mmengine.hooks import Hook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class TripletOnly(Hook):
    """Silences the identity loss, whose BatchNorm sees another batch in each process."""

    def before_train(self, runner):
        runner.bare_model.classifier.weight.data.zero_()
