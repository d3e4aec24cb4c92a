"""The devices that a reference runs on. This is the only place that knows their names, and it imports no framework."""

import os
import platform
import re
import sys
from pathlib import Path

from cacheoracle.errors import CacheOracleError

TITLES = {"cpu": "the CPU", "metal": "Metal", "mps": "MPS", "cuda": "CUDA"}
MLX_DEVICES, TORCH_DEVICES = ("cpu", "metal", "cuda"), ("cpu", "mps", "cuda")
GPU = "gpu"  # stands for the one that is there
DEFAULT_VARIABLE = "CACHEORACLE_DEVICE"


def is_apple_silicon() -> bool:
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


def resolved(name: str, for_torch: bool = False) -> str:
    """Return the device that a name stands for. Without any GPU, `gpu` is Apple's, as a pin made on a Mac means it."""
    if name != GPU:
        return name
    return "cuda" if not is_apple_silicon() and _nvidia_gpus() else "mps" if for_torch else "metal"


def asked_default() -> str | None:
    """Return the device that the environment makes MLX's default, if any."""
    name = os.environ.get(DEFAULT_VARIABLE)
    if name and name not in (*MLX_DEVICES, GPU):
        raise CacheOracleError(f"{DEFAULT_VARIABLE} is {name!r}. Set it to one of: {', '.join(MLX_DEVICES)}, {GPU}.")
    return resolved(name) if name else None


def default_device(for_torch: bool = False) -> str:
    return "cpu" if for_torch else asked_default() or ("metal" if is_apple_silicon() else "cpu")


def is_missing(name: str) -> bool:
    """Return whether this machine surely lacks the device."""
    return name in ("metal", "mps") and not is_apple_silicon()


def chip(device: str | None = None) -> str:
    """Return the name of the processor that computes. On Apple silicon, one name covers the CPU and the GPU."""
    from cacheoracle.process import output_of  # imported late: `diff` starts faster without subprocess

    if device == "cuda":
        return ", ".join(_nvidia_gpus()) or "an unknown GPU"
    if sys.platform == "darwin":
        return output_of("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    try:
        named = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        named = None
    return named[1].strip() if named else platform.machine()


def macos_version() -> str | None:
    """The version of macOS decides which of Metal's kernels run, and brings the CPU's BLAS."""
    return platform.mac_ver()[0] or None


def _nvidia_gpus() -> list[str]:
    from cacheoracle.process import output_of

    return sorted(set((output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader") or "").splitlines()))
