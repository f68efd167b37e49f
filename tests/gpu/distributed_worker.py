"""One of the two ranks of test_distributed.py. Its arguments are the device and a folder for what it compiled."""

import copy
import faulthandler
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import cutlass_ops as ops
from cutlass_ops.compiler import pool


def assert_close(actual, expected):
    assert actual.shape == expected.shape and (actual - expected).norm() <= 1e-4 * expected.norm()


def data_parallel(rank, device):
    model = torch.nn.Sequential(ops.nn.GatedMLP(16, 24), ops.nn.Linear(16, 24, activation="gelu")).to(device)
    batches = torch.randn(2, 2, 40, 16, device=device)
    ops.par_compile(ops.nn.lower(model, batches[0, 0]))
    alone, shared = copy.deepcopy(model), torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD([*shared.parameters(), *alone.parameters()], lr=0.5)
    for batch in batches:
        optimizer.zero_grad()
        shared(batch[rank]).square().mean().backward()
        alone(batch).square().mean().backward()
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(ours.grad, expected.grad)
        optimizer.step()


def tensor_parallel(rank, device):
    """Gloo has few collectives for a GPU's tensors, so each rank cuts its own shards and only sums are exchanged."""
    # `init_device_mesh` would add an NCCL group, which refuses two ranks on one GPU.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)

    def share(tensor, placement):
        return tensor.chunk(2, placement.dim)[rank] if placement.is_shard() else tensor

    def check(function, reference, *described):
        wholes = [torch.randn(shape, device=device).double().requires_grad_() for shape, _ in described]
        placements = [placement for _, placement in described]
        shards = [share(w.detach(), p).float().contiguous() for w, p in zip(wholes, placements, strict=True)]
        tensors = [DTensor.from_local(s.requires_grad_(), mesh, [p]) for s, p in zip(shards, placements, strict=True)]
        y, expected = function(*tensors), reference(*wholes)
        (placement,) = (y := y.redistribute(mesh, [Replicate()]) if y.placements[0].is_partial() else y).placements
        assert y.shape == expected.shape
        assert_close(y.to_local(), share(expected, placement))
        gradient = torch.randn_like(expected)
        y.to_local().backward(share(gradient, placement).float().contiguous())
        expected.backward(gradient)
        for shard, whole, placement in zip(shards, wholes, placements, strict=True):
            assert_close(shard.grad, share(whole.grad, placement))

    def two_layers(linear):
        return lambda x, first, first_bias, second, bias: linear(linear(x, first, first_bias), second, bias)

    ours, theirs = lambda *t: ops.nn.linear(*t, "gelu"), lambda *t: F.gelu(F.linear(*t))
    x, column, row = ((2, 20, 16), Replicate()), ((48, 16), Shard(0)), ((24, 48), Shard(1))
    check(ours, theirs, x, column, ((48,), Shard(0)))
    check(ours, theirs, ((40, 48), Shard(1)), row, ((24,), Replicate()))
    check(ours, theirs, ((80, 16), Shard(0)), ((24, 16), Replicate()), ((24,), Replicate()))
    check(ops.nn.linear, F.linear, ((40, 48), Shard(1)), row)
    block = (x, column, ((48,), Shard(0)), row, ((24,), Replicate()))
    check(two_layers(ours), two_layers(theirs), *block)
    check(torch.compile(two_layers(ours), fullgraph=True, backend="aot_eager"), two_layers(theirs), *block)

    weight = DTensor.from_local(torch.ones(24, 16, device=device), mesh, [Shard(0)])
    with pytest.raises(ops.OperandError, match="x is a plain tensor beside a DTensor"):
        ops.nn.linear(torch.ones(4, 16, device=device), weight)
    with pytest.raises(ops.UnsupportedError, match="gated layer takes no DTensors"):
        ops.nn.gated_linear(weight, weight)
    with pytest.raises(ops.OperandError, match="takes plain tensors"):
        ops.nn.lower(ops.nn.linear, weight, weight)


def main(device, folder):
    faulthandler.enable()
    compiled, compile_job = [], pool._compile
    pool._compile = lambda job, *args: compiled.append(job.key) or compile_job(job, *args)
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    rank = dist.get_rank()
    torch.manual_seed(0)
    data_parallel(rank, device)
    tensor_parallel(rank, device)
    Path(folder, f"rank{rank}.txt").write_text("\n".join(compiled))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
