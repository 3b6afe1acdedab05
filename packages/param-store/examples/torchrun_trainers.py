"""The recommender on several trainers: dense weights through DDP, rows through running shards.

    param-store serve --port 2222 --shard 0 --num-shards 2 &
    param-store serve --port 2223 --shard 1 --num-shards 2 &
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 torchrun_trainers.py \\
        127.0.0.1:2222 127.0.0.1:2223
"""

import argparse

import torch
import torch.distributed as dist
from recommender import Clicks, Recommender, accuracy
from torch import nn

import param_store as ps


def train(store, steps):
    torch.manual_seed(0)  # every trainer draws the same batch, and takes its own part of it
    clicks, model = Clicks(), nn.parallel.DistributedDataParallel(Recommender(store))
    # With the group, the rows' gradients are averaged as DDP's are, and each step is pushed once.
    rows = ps.StoreOptimizer(model, process_group=dist.group.WORLD)
    optimizers = rows, torch.optim.Adam(model.parameters())
    part = slice(dist.get_rank(), None, dist.get_world_size())
    for _ in range(steps):
        ids, clicked = clicks.batch(1024)
        scores = model({name: column[part] for name, column in ids.items()})
        nn.functional.binary_cross_entropy_with_logits(scores, clicked[part]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"accuracy {accuracy(model.module, clicks):.3f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("addresses", nargs="+", metavar="HOST:PORT", help="every shard, in order")
    parser.add_argument("--steps", type=int, default=300)
    flags = parser.parse_args()
    dist.init_process_group("gloo")
    with ps.connect(flags.addresses) as store:
        train(store, flags.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
