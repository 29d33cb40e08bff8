"""The launchers under comparison."""

import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

FT_PACKAGES = ("nvidia-resiliency-ext==0.4.1", "defusedxml")


@dataclass(frozen=True)
class Launcher:
    name: str
    command: tuple[str, ...]
    heartbeats: bool = False


TORCHRUN = Launcher("torchrun", (sys.executable, "-m", "torch.distributed.run"))
DDPWATCH = Launcher("ddpwatch", (sys.executable, "-m", "ddpwatch", "torchrun"))
WARM = Launcher("warm", (*DDPWATCH.command, "--warm-restart"))


def ft_launcher(folder: Path) -> Launcher:
    """Install it in an environment of its own, which sees our torch. Raises if pip fails."""
    program = folder / "bin" / "ft_launcher"
    if not program.exists():
        venv.create(folder, with_pip=True)
        install = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, *FT_PACKAGES], check=True, stdout=sys.stderr, timeout=120)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "torch-of-the-benchmark.pth").write_text(sysconfig.get_path("purelib"))
    flags = ("--ft-rank-heartbeat-timeout=120", "--ft-initial-rank-heartbeat-timeout=600")
    return Launcher("ft_launcher", (str(program), *flags), heartbeats=True)
