import numpy as np
import pytest
import torch

from mmscformer import SCFormer

PARAMETERS = dict(
    xxs=1_746_237, xs=3_606_282, s=6_388_191, m=11_430_912, ml=22_499_183, l=30_875_866
)
GMACS_AT_224 = dict(xxs=0.30, xs=0.57, s=1.02, m=1.48, ml=3.45, l=5.16)


@pytest.mark.parametrize("case", ["regular", "tiny"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_matches_the_reference_vector(shared_data, case, layout):
    golden = np.load(shared_data.parent / "spec/scformer_golden.npz")
    arch = dict(
        channels=(8, 16, 40, 32), depths=(2,) * 4, expansions=(4, 4, 4, 3), depthwise_ffn_stages=2
    )
    model = SCFormer(arch, out_norm=False).eval()
    model.memory_format = layout
    model.load_state_dict({k[6:]: torch.tensor(golden[k]) for k in golden if k[:6] == "state."})
    outputs = model(torch.tensor(golden[f"{case}.input"]))
    assert len(outputs) == 4
    for i, output in enumerate(outputs):
        np.testing.assert_allclose(output.detach(), golden[f"{case}.output{i}"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("arch", PARAMETERS)
def test_parameters_and_macs(arch):
    from torch.utils.flop_counter import FlopCounterMode

    model = SCFormer(arch, out_norm=False).eval()
    assert sum(p.numel() for p in model.parameters()) == PARAMETERS[arch]
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.zeros(1, 3, 224, 224))
    assert counter.get_total_flops() / 2e9 == pytest.approx(GMACS_AT_224[arch], abs=0.006)
