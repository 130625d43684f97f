"""What only a GPU shows: the host runs ahead of the device, and programs run side by side."""

import numpy as np
import pytest
import torch

from benchmarks.gpu.parity import siblings
from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import LoraSpec
from tinsmith_worker.engine.kernels.compare import compare
from tinsmith_worker.engine.kernels.cuda.graphs import Recorder
from tinsmith_worker.engine.kernels.cuda.linear import JointLinear
from tinsmith_worker.engine.kernels.cuda.lora import GroupedLora
from tinsmith_worker.engine.kernels.cuda.parity import Inputs
from tinsmith_worker.engine.lora.routes import LoopedUpdates, Route
from tinsmith_worker.engine.upload import send, upload

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter does one thing at a time")


def test_tables_arrive_intact_when_the_host_is_far_ahead(device):
    array, buffer, arrived = np.zeros(1000, dtype=np.int64), torch.empty(1000, dtype=torch.int64, device=device), []
    torch.cuda._sleep(1 << 29)
    for number in range(50):
        array[:] = number
        arrived += [*upload([array], device), upload([array], device, buffer)[0].clone(), send(array, device)]
    assert (torch.stack(arrived).view(50, -1).cpu() == torch.arange(50)[:, None]).all()


@torch.inference_mode()
def test_replays_of_joint_layers_never_read_the_sums_of_the_step_before(device):
    make, sizes = Inputs(device, torch.bfloat16), (4096, 1024, 1024)
    layers = siblings(make, 4096, *sizes)
    sites = [Site(layer.site, "attn", 4096, size) for layer, size in zip(layers, sizes, strict=True)]
    routes = [Route(row, row + 2, make.adapter(LoraSpec(1 + row // 2), sites, 0.03)) for row in range(0, 32, 2)]
    lora, x, inputs = GroupedLora(sites, device), make.normal(32, 4096), make.normal(2, 32, 4096)
    joint, router = JointLinear(layers, lora), layers[0].router

    def forward():
        return torch.cat([joint.forward(i, x) for i in range(3)], dim=1)

    with router.use(lora(routes)):
        forward()  # This uploads the routes' table, which a capture may not do.
        replay = Recorder(device).record(forward)
        outputs = []
        for step in range(400):
            x.copy_(inputs[step % 2])
            outputs.append(replay().clone())
    with router.use(LoopedUpdates(routes)):
        compare(outputs[:2], [torch.cat([layer(own) for layer in layers], dim=1) for own in inputs], make.tolerance)
    assert all(torch.equal(output, outputs[step % 2]) for step, output in enumerate(outputs))
