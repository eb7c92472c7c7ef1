"""Each kind of parallel training against one process with the whole batch, under torchrun."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import parallel

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group()
rank, mesh = dist.get_rank(), init_device_mesh("cuda", (2,))


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def sync_batch_norm(model):
    return ddp(nn.SyncBatchNorm.convert_sync_batchnorm(model))


def fsdp2(model):
    for part in model[0], model[2], model:
        fully_shard(part, mesh=mesh)
    return model


def fsdp1(model):
    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([nn.Linear]))


def fsdp1_with_original_parameters(model):
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=True)


def tensor_parallel(model):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in batches:
        loss = (model(batch) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval()(torch.ones(2, 6, device="cuda"))


for wrap in ddp, sync_batch_norm, fsdp2, fsdp1, fsdp1_with_original_parameters, tensor_parallel:
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(8) if wrap is sync_batch_norm else nn.Tanh()
    model = nn.Sequential(nn.Linear(6, 8), middle, nn.Linear(8, 3)).cuda()
    batches = torch.randn(5, 8, 6, device="cuda")
    expected = train(copy.deepcopy(model), batches)
    shards = batches if wrap is tensor_parallel else batches.chunk(2, 1)[rank]
    torch.testing.assert_close(train(wrap(model), shards) + 0, expected)
dist.destroy_process_group()
print("passed")
