"""Two small models, and a training step for each way of laying one out over two Gloo ranks."""


def build(name, width, length=16, blocks=4):
    """A `Sequential` of blocks, and a function that makes a batch for it."""
    import torch
    from torch import nn
    from torch.nn import functional

    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, hidden):
            return hidden + self.down(functional.gelu(self.up(hidden)))

    class Transformer(Mlp):
        def __init__(self):
            super().__init__()
            self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
            self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

        def forward(self, hidden):
            normed = self.first_norm(hidden)
            heads = (layer(normed).unflatten(2, (-1, width // 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
            hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
            return hidden + self.down(functional.gelu(self.up(self.second_norm(hidden))))

    torch.manual_seed(0)
    block, shape = {"mlp": (Mlp, [width]), "transformer": (Transformer, [length, width])}[name]
    return nn.Sequential(*(block() for _ in range(blocks))), lambda size: torch.randn(size, *shape)


def training_step(model, batch, layout, microbatches=1, chunks=1, optimizer="SGD"):
    """`batch` is the global one. The layout is single, data, fsdp, tensor, sequence or pipeline."""
    import torch
    import torch.distributed as dist
    from torch.nn.functional import mse_loss

    if layout == "pipeline":
        model, run = _pipelined(model, batch, microbatches, chunks)
    else:
        if layout in ("data", "fsdp"):
            batch = batch.chunk(2)[dist.get_rank()]
        if layout == "sequence":
            batch = batch.chunk(2, dim=1)[dist.get_rank()].contiguous()
        model = _wrapped(model, layout)

        def run():
            loss = mse_loss(model(batch), batch)
            loss.backward()
            return loss.item()

    updater = getattr(torch.optim, optimizer)(model.parameters(), lr=1e-3)

    def step():
        result = run()
        updater.step()
        updater.zero_grad()
        return result

    return step


def _wrapped(model, layout):
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    if layout == "data":
        return torch.nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (2,))
        for module in *model, model:
            fully_shard(module, mesh=mesh)
    if layout in ("tensor", "sequence"):
        mesh = init_device_mesh("cpu", (2,))
        for block in model:
            _split_by_tensor(block, mesh, splits_sequence=layout == "sequence")
    return model


def _split_by_tensor(block, mesh, splits_sequence):
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    between = Shard(1) if splits_sequence else Replicate()
    plan = {"up": ColwiseParallel(input_layouts=between), "down": RowwiseParallel(output_layouts=between)}
    if hasattr(block, "q"):
        plan |= {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel(output_layouts=between)}
        # The three projections then share one sum in the backward pass, as in Megatron and torchtitan.
        block.first_norm.register_forward_hook(
            lambda _, __, result: DTensor.from_local(result, mesh, [between]).redistribute(mesh, [Replicate()])
        )
    parallelize_module(block, mesh, plan)


def _pipelined(model, batch, microbatches, chunks):
    import torch
    import torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
    from torch.nn.functional import mse_loss

    rank, count = dist.get_rank(), 2 * chunks
    size = len(model) // count
    parts = {index: model[index * size : (index + 1) * size] for index in range(rank, count, 2)}
    stages = [PipelineStage(part, index, count, torch.device("cpu")) for index, part in parts.items()]
    if chunks == 1:
        schedule = Schedule1F1B(stages[0], microbatches, loss_fn=mse_loss)
    else:
        schedule = ScheduleInterleaved1F1B(stages, microbatches, loss_fn=mse_loss)

    def run():
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)

    return torch.nn.ModuleList(parts.values()), run
