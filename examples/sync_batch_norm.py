"""Train a small network with SyncBatchNorm on uneven batches, and compare with one process.

    torchrun --standalone --nproc-per-node 2 examples/sync_batch_norm.py

With a GPU for each rank it uses NCCL or RCCL. Otherwise the kernels run in Triton's interpreter, over gloo.
"""

import copy
import os

import torch
import torch.distributed as dist

# The optimizer imports this too. Imported once a group exists, it keeps the group alive in its default
# arguments, and gloo's threads may then abort the process as it exits.
import torch.distributed.nn

import wavenorm as wn


def main() -> None:
    """Print each step's loss over all ranks, beside that of one process with the whole batch."""
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        os.environ["TRITON_INTERPRET"] = "1"
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, sizes = dist.get_rank(), [2 + each for each in range(dist.get_world_size())]

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), wn.nn.BatchNorm2d(8, activation="relu"), torch.nn.Conv2d(8, 1, 1)
    alone = torch.nn.Sequential(*layers).to(device)
    synced = wn.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    optimizer = torch.optim.SGD([*alone.parameters(), *synced.parameters()], lr=0.05)

    for step in range(3):
        images = torch.randn(sum(sizes), 3, 8, 8).to(device)
        share = synced(images.split(sizes)[rank]).square().mean((1, 2, 3)).sum() / sum(sizes)
        whole = alone(images).square().mean()
        optimizer.zero_grad()
        (share + whole).backward()
        # DistributedDataParallel would average these, but on the CPU it refuses any SyncBatchNorm.
        for tensor in (share.detach(), *(each.grad for each in synced.parameters())):
            dist.all_reduce(tensor)
        optimizer.step()
        if rank == 0:
            print(
                f"step {step}: {share.item():.5f} over {len(sizes)} ranks, {whole.item():.5f} in one process"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
