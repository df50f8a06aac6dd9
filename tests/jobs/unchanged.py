"""A job that knows nothing of marey: unchanged.py STORE [spawn|fork]. Without a start method it is one rank."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist

data = torch.utils.data.TensorDataset(torch.ones(3, 4))
model = torch.nn.Linear(4, 4)
# At the top, so that a launcher builds one too.
optimizer = torch.optim.SGD(model.parameters())


def train(rank, world_size):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=world_size)
    for (batch,) in torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork"):
        model(batch).sum().backward()
        dist.all_reduce(model.weight.grad)
        optimizer.step()
    subprocess.run([sys.executable, "-c", "import sys; 'marey' in sys.modules and sys.modules['marey'].step()"])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) > 2:
        torch.multiprocessing.start_processes(train, (2,), nprocs=2, start_method=sys.argv[2])
    else:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
