"""Hooks that really cause a fault, and a quick way to run a job in a process of its own."""

import multiprocessing
import os
import resource
import signal
import stat
import sys
from pathlib import Path
from unittest import mock

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

import mmscformer
from mmscformer.errors import UserError

from ..helpers import REPO, free_port


@HOOKS.register_module()
class Fault(Hook):
    """Does ``action`` at the hook point ``when``, once ``iteration`` steps are finished."""

    def __init__(self, action, iteration, when="before_train_iter", rank=0, steps=1):
        def trigger(runner, **arguments):
            if runner.rank == rank and iteration <= runner.iter < iteration + steps:
                getattr(self, action)(runner, **arguments)

        setattr(self, when, trigger)

    def sigkill(self, runner, **_):
        os.kill(os.getpid(), signal.SIGKILL)

    def sigterm(self, runner, **_):
        os.kill(os.getpid(), signal.SIGTERM)

    def sigterm_group(self, runner, **_):
        assert os.getpgrp() == os.getpid(), "only in a group that this job leads"
        os.killpg(os.getpid(), signal.SIGTERM)

    def ctrl_c(self, runner, **_):
        assert os.getpgrp() == os.getpid(), "only in a group that this job leads"
        os.killpg(os.getpid(), signal.SIGINT)

    def sigkill_while_writing(self, runner, **_):
        def die_half_way(descriptor):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                self.sigkill(runner)

        os.fsync = die_half_way

    def sigkill_after_rename(self, runner, **_):
        rename = Path.replace
        Path.replace = lambda *paths: (rename(*paths), self.sigkill(runner))

    def fill_disk(self, runner, **_):
        runner.logger.handlers.clear()  # The log is a file too, and already over the limit.
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))

    def nan_input(self, runner, data_batch, **_):
        data_batch["inputs"][0] *= float("nan")

    def nan_gradient(self, runner, **_):
        next(runner.model.parameters()).register_hook(lambda grad: grad * float("nan"))

    def zero_classifier(self, runner, **_):
        runner.bare_model.classifier.weight.data.zero_()

    def nan_weight(self, runner, **_):
        next(runner.model.parameters()).data.fill_(float("nan"))


@HOOKS.register_module()
class SaveEachRank(Hook):
    def after_train(self, runner):
        parameters = {key: value.detach() for key, value in runner.bare_model.named_parameters()}
        torch.save(parameters, f"{runner.work_dir}/rank{runner.rank}.pt")


def _job(folder, cfg, env, keywords):
    os.setsid()
    os.chdir(folder)
    os.environ.update(env)
    torch.set_num_threads(1)
    try:
        mmscformer.train(Config(cfg, format_python_code=False), **keywords)
    except UserError as error:
        Path(f"error{env.get('RANK', '')}.txt").write_text(str(error))
        sys.exit(1)


def train_apart(cfg, ranks=1, **keywords):
    """Train in new processes, and return the exit status: one, or a list for several ranks."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            __name__,
            "tests.engine.toy",
            "mmscformer.apis.train",
            "mmdet.models",
            "mmseg.models",
            "torch._dynamo",
        ]
    )
    envs = [{}]
    if ranks > 1:
        keywords["launcher"] = "pytorch"
        group = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME="lo")
        envs = [
            dict(group, WORLD_SIZE=str(ranks), RANK=str(i), LOCAL_RANK=str(i)) for i in range(ranks)
        ]
    jobs = [
        context.Process(target=_job, args=(Path.cwd(), cfg.to_dict(), env, keywords))
        for env in envs
    ]
    # The server must find this `tests`, and not the one that mmsegmentation installs.
    with mock.patch.dict(os.environ, PYTHONPATH=str(REPO)):
        for job in jobs:
            job.start()
    for job in jobs:
        job.join(180)
    statuses = [job.exitcode for job in jobs]
    for job in jobs:
        job.kill()
    return statuses if ranks > 1 else statuses[0]


def fault(action, iteration, **options):
    return dict(type="Fault", action=action, iteration=iteration, **options)
