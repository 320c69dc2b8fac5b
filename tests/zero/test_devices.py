"""Every tensor that the core makes is on a device that it has chosen, and never on the default."""

import torch
from torch import nn

import distopt
from tests import transports
from tests.ranks import Cases
from tests.zero.support import STAGES, Net, assert_close, batch, both
from tests.zero.test_contract import Trust


def two_kinds(model):
    # Fused, because torch's other forms put their step counts on the default device.
    return [
        torch.optim.AdamW(model.blocks.parameters(), fused=True),
        Trust([*model.head.parameters()]),
    ]


@Cases(2).pairs(stage=STAGES, transport=["native", "staged"], offload=[False, True])
def test_a_wrong_default_device_changes_nothing(stage, transport, offload):
    """A tensor made without a device lands on "meta", where it has no values to compute with."""
    tokens = batch(0, distopt.rank())

    def run(default):
        side, _ = both(Net, two_kinds, precision=torch.float32, stage=0)
        model = side.optimizer.unwrap()
        with torch.device(default), transports.using(transport):
            optimizer = distopt.ZeroOptimizer(
                model,
                two_kinds(model),
                stage=stage,
                offload=offload,
                dtype=torch.float16,
                reduce_dtype=torch.float16,
                max_grad_norm=0.1,
                loss_scaler=distopt.LossScaler(8),
            )
            norms = []
            for _ in range(2):
                optimizer.backward(model(tokens), weight=3)
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
                optimizer.step()
                optimizer.zero_grad()
                optimizer.load_state_dict(optimizer.state_dict())
                with optimizer.gathered():
                    norms += [optimizer.grad_norm(), model(tokens).detach()]
            return norms, optimizer.weight_norm(), optimizer.unwrap().state_dict()

    assert_close(run("meta"), run("cpu"), atol=0, rtol=0)
