"""The workload of `ddpwatch doctor --stress`: one rank, started by torchrun.

Arguments: SECONDS PROGRESS_FILE [CUDA_INDEX for each rank]. With no index it runs on CPU and gloo.
After each round, rank 0 adds the seconds that it has run to the progress file, as a line.
"""

import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class WorkloadSize:
    batch: int
    channels: int
    pixels: int
    width: int
    length: int
    copied: int  # elements


# Large enough to keep a data-centre GPU busy, and small enough for a card with 4 GB.
ON_GPU = WorkloadSize(batch=32, channels=256, pixels=56, width=1024, length=256, copied=2**22)
ON_CPU = WorkloadSize(batch=4, channels=8, pixels=16, width=32, length=16, copied=2**14)


class WrongResult(Exception):
    """A result was wrong in a way that only faulty hardware explains."""


class StressModel(nn.Module):  # type: ignore[misc]
    """Three kinds of kernels, which fail in different ways, in one backward pass."""

    def __init__(self, size: WorkloadSize) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(size.channels, size.channels, 3, padding=1) for _ in range(4)
        )
        self.attention = nn.TransformerEncoderLayer(
            size.width, 8, 4 * size.width, dropout=0.0, batch_first=True
        )
        self.lstm = nn.LSTM(size.width, size.width, batch_first=True)

    def forward(self, images: Any, tokens: Any) -> Any:
        for convolution in self.convolutions:
            images = convolution(images).relu()
        outputs = (images, self.attention(tokens), self.lstm(tokens)[0])
        return sum(output.pow(2).mean() for output in outputs)


def check_transfers(numbers: Any, device: Any) -> None:
    """Send whole numbers to the device, through an all-reduce and back. Their sums are exact."""
    copy = numbers.to(device, copy=True)
    if not torch.equal(copy.cpu(), numbers):
        raise WrongResult(f"data changed on its way to {device} and back")
    dist.all_reduce(copy)
    if not torch.equal(copy.cpu(), numbers * dist.get_world_size()):
        raise WrongResult(f"an all-reduce gave a wrong sum on {device}")


def any_rank(vote: bool, device: Any) -> bool:
    """Returns True if any rank votes so.

    A rank that stopped by its own clock would hang the others.
    """
    votes = torch.tensor([float(vote)], device=device)
    dist.all_reduce(votes)
    return bool(votes.item())


def stress(seconds: float, progress_path: str, device: Any) -> None:
    size = ON_GPU if device.type == "cuda" else ON_CPU
    torch.manual_seed(0)  # every rank needs the same numbers, to know their sum
    numbers = torch.randint(2**16, (size.copied,)).float()
    images = torch.randn(size.batch, size.channels, size.pixels, size.pixels, device=device)
    tokens = torch.randn(size.batch, size.length, size.width, device=device)
    model = DistributedDataParallel(StressModel(size).to(device))
    # Weights that barely move can't diverge, so a non-finite loss means a hardware fault.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
    began = None
    over = False
    while not over:
        for _ in range(8):  # several, so that the GPU is seldom idle for the checks
            optimizer.zero_grad()
            loss = model(images, tokens)
            loss.backward()
            optimizer.step()
        if not loss.isfinite().item():
            raise WrongResult(f"the loss became {loss.item()} on {device}")
        check_transfers(numbers, device)
        began = began or time.monotonic()  # the first round mostly loads kernels
        elapsed = time.monotonic() - began
        if dist.get_rank() == 0:
            with open(progress_path, "a") as progress:
                print(f"{elapsed:.2f}", file=progress)
        over = any_rank(elapsed >= seconds, device)


def main() -> None:
    seconds, progress_path, *indices = sys.argv[1:]
    device = torch.device(f"cuda:{indices[int(os.environ['LOCAL_RANK'])]}" if indices else "cpu")
    if indices:
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # tensor cores draw the most power
    dist.init_process_group("nccl" if indices else "gloo")
    stress(float(seconds), progress_path, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
