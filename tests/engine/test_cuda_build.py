"""GPUs that PyTorch cannot use, with a stand-in for nvidia-smi and for what CUDA reports."""

import pytest
import torch

import mmscformer
from mmscformer import device
from mmscformer.errors import ConfigError

from .toy import toy_config

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a GPU that the driver sees and PyTorch does not."""

    def set_up(cuda, driver, capability):
        program = tmp_path / "nvidia-smi"
        program.write_text(
            '#!/bin/sh\ncase "$1" in\n*=name) echo "Some GPU";;\n'
            f"*=driver_version) echo {driver};;\n"
            f"*) {f'echo {capability}' if capability else 'exit 2'};;\nesac\n"
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        device._gpu_seen_by_driver.cache_clear()

    yield set_up
    device._gpu_seen_by_driver.cache_clear()


@pytest.mark.parametrize(
    ("built_for", "capability", "remedy"),
    [
        (CU130, (7, 0), "TORCH_BUILD=cu126"),
        (CU130, (8, 9), None),  # By sm_86's kernels.
        (CU130, (13, 0), None),  # By PTX.
        (CU130, (3, 7), "No current build"),
        (CU126, (7, 0), None),
        (CU126, (12, 0), "TORCH_BUILD=cu130"),
    ],
)
def test_a_gpu_without_kernels(monkeypatch, built_for, capability, remedy):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Some GPU")
    problem = device.cuda_problem()
    if remedy:
        assert remedy in problem
    else:
        assert problem is None


@pytest.mark.parametrize(
    ("cuda", "driver", "capability", "message"),
    [
        ("13.0", "535.183.01", "8.0", r"driver 580 .* driver 535\. Install .*=cu126"),
        ("13.0", "470.256.02", None, r"Update the driver to 525 .*=cu126"),
        ("13.0", "570.86.10", "12.0", r"Update the driver to 580 .*=cu130"),
        (None, "580.65.06", "8.6", r"without CUDA\. Install "),
    ],
)
def test_training_does_not_silently_take_the_cpu(machine, cuda, driver, capability, message):
    machine(cuda, driver, capability)
    with pytest.raises(ConfigError, match=message):
        mmscformer.train(toy_config())
    assert "cannot use the GPU" in mmscformer.describe_environment()["device"]


def test_the_cpu_can_still_be_chosen(machine, monkeypatch):
    machine("13.0", "535.183.01", "8.0")
    assert mmscformer.train(toy_config(), device="cpu").iter == 12
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert mmscformer.train(toy_config(), work_dir="hidden").iter == 12
