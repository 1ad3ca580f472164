"""Hooks that really cause a fault, and a quick way to run a job in a process of its own."""

import multiprocessing
import os
import resource
import runpy
import signal
import stat
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from PIL import Image

import mmscformer
from mmscformer.cli import main
from mmscformer.engine import distributed
from mmscformer.errors import ConfigError, UserError

from ..helpers import REPO, free_port


@HOOKS.register_module()
class InjectFault(Hook):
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

    def hang_up_launcher(self, runner, **_):
        os.kill(os.getppid(), signal.SIGHUP)
        time.sleep(1)

    def sigterm_group(self, runner, **_):
        assert os.getpgrp() == os.getpid(), "only in a group that this job leads"
        os.killpg(os.getpid(), signal.SIGTERM)

    def close_terminal(self, runner, **_):
        """Imitate a closed terminal: the whole group gets SIGHUP, and writing output fails."""
        master, slave = os.openpty()
        os.dup2(slave, 1)
        os.dup2(slave, 2)
        os.close(master)
        assert os.getpgrp() == os.getpid(), "only in a group that this job leads"
        os.killpg(os.getpid(), signal.SIGHUP)

    def kill_launcher(self, runner, **_):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(1)

    def exhaust_memory(self, runner, **_):
        torch.empty(2**60, dtype=torch.uint8)

    def wait_as_in_nccl(self, runner, **_):
        time.sleep(600)

    def crash(self, runner, **_):
        raise RuntimeError("a kernel failed")

    def start_a_second_run(self, runner, **_):
        with pytest.raises(ConfigError, match="Another run is using"):
            mmscformer.train(runner.cfg, resume=True)
        Path("refused").touch()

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
class DeleteFile(Hook):
    def __init__(self, path, iteration):
        self.path, self.iteration = Path(path), iteration

    def after_train_iter(self, runner, **_):
        if runner.iter + 1 == self.iteration:
            self.path.unlink(missing_ok=True)


@HOOKS.register_module()
class CountImagesOpened(Hook):
    """Counts the images that each rank opens before the first step."""

    def __init__(self):
        self.counting = mock.patch("PIL.Image.open", wraps=Image.open)
        self.opened = self.counting.start()

    def before_train(self, runner):
        self.counting.stop()
        Path(f"opened{runner.rank}.txt").write_text(str(self.opened.call_count))


@HOOKS.register_module()
class SaveEachRank(Hook):
    def after_train(self, runner):
        parameters = {key: value.detach() for key, value in runner.bare_model.named_parameters()}
        torch.save(parameters, f"{runner.work_dir}/rank{runner.rank}.pt")


def _in_child(folder, env, job, *arguments):
    os.setsid()
    os.chdir(folder)
    os.environ["TORCH_HOME"] = str(folder / "torch_home")
    os.environ.update(env)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    distributed._GRACE_SECONDS = 3
    torch.set_num_threads(1)
    sys.exit(job(*arguments))


def _train(cfg, keywords):
    try:
        mmscformer.train(Config(cfg, format_python_code=False), **keywords)
    except UserError as error:
        Path(f"error{os.environ.get('RANK', '')}.txt").write_text(str(error))
        return 1


def _command(words, script):
    with Path("output.txt").open("ab") as output:
        os.dup2(output.fileno(), 1)
    if script is None:
        return main(words)
    sys.argv = [str(script), *words]
    runpy.run_path(str(script), run_name="__main__")


def _run_apart(envs, *job):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    processes = [context.Process(target=_in_child, args=(Path.cwd(), env, *job)) for env in envs]
    # The server must find this `tests`, and not the one that mmsegmentation installs.
    with mock.patch.dict(os.environ, PYTHONPATH=str(REPO)):
        for process in processes:
            process.start()
    for process in processes:
        process.join(180)
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses


def torchrun_variables(ranks):
    group = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME="lo")
    return [
        dict(group, WORLD_SIZE=str(ranks), RANK=str(i), LOCAL_RANK=str(i)) for i in range(ranks)
    ]


def train_in_subprocess(cfg, ranks=1, **keywords):
    """Train in new processes, and return the exit status: one, or a list for several ranks."""
    if ranks == 1:
        return _run_apart([{}], _train, cfg.to_dict(), keywords)[0]
    keywords["launcher"] = "pytorch"
    return _run_apart(torchrun_variables(ranks), _train, cfg.to_dict(), keywords)


def run_in_subprocess(words, envs, script=None):
    """Run a command or script in all these environments at once, and return what they print."""
    statuses = _run_apart(envs, _command, words, script)
    output = Path("output.txt").read_text()
    assert statuses == [0] * len(envs), output
    return output


def fault(action, iteration, **options):
    return dict(type="InjectFault", action=action, iteration=iteration, **options)
