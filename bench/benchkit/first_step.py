"""torchrun's script in `startup`: one step of FloWaveNet, and then the time on standard output.

It imports only what such a script must, and its clips and features were prepared ahead.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from lockstep.models.flowavenet import FloWaveNet
from torch.nn.parallel import DistributedDataParallel


def main(prepared_file: str) -> None:
    dist.init_process_group("gloo")
    prepared = torch.load(prepared_file)
    batch = [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in prepared["batch"]]
    network = FloWaveNet(**prepared["options"])
    network.initialize(*batch)
    for parameter in network.unused_parameters():
        parameter.requires_grad_(False)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=prepared["lr"], fused=True)
    model = DistributedDataParallel(network, gradient_as_bucket_view=True)
    log_p, logdet = model(*batch)
    (-(log_p + logdet)).backward()
    torch.nn.utils.clip_grad_norm_(trained, prepared["clip_norm"], foreach=True)
    optimizer.step()
    if dist.get_rank() == 0:
        finished = time.time()
        from benchkit.measure import own_peak_memory

        print(finished, own_peak_memory(), flush=True)
    dist.destroy_process_group()
    os._exit(0)  # A thread of Gloo's that frees a tensor while Python shuts down would abort.


if __name__ == "__main__":
    main(sys.argv[1])
