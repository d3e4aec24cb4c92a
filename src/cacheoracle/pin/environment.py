"""The machine, the installed packages and the environment switches, found without importing any of them."""

import json
import os
import platform
import re
from collections.abc import Mapping
from functools import partial
from importlib import metadata, util
from importlib.machinery import PathFinder
from pathlib import Path

from blake3 import blake3

from cacheoracle.errors import CacheOracleError
from cacheoracle.pin.devices import chip, macos_version
from cacheoracle.pin.digests import digest_of
from cacheoracle.process import output_of

_SECRET = re.compile("(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)$")
TF32_SWITCH = "MLX_ENABLE_TF32"
_MLX_SWITCHES = ("MLX_", "MTPLX_")
# These choose kernels or allow TF32. Others, such as TORCH_HOME and CUDA_VISIBLE_DEVICES, do not change a bit.
_TORCH_SWITCHES = (
    *("NVIDIA_TF32_", "TORCH_ALLOW_TF32", "TORCH_BLAS_", "TORCH_CUDNN_", "CUBLAS_WORKSPACE"),
    *("PYTORCH_MPS_", "PYTORCH_ENABLE_MPS", "ATEN_CPU_", "ONEDNN_", "DNNL_", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"),
)
_SWITCH_PREFIXES = {"mlx-lm": ("MLX_",), "transformers": _TORCH_SWITCHES}
_applied: dict[str, str] = {}


def package_version(name: str) -> str | None:
    """Return a version such as `0.32.2`. A checkout adds its commit and changes, and a plain copy its digest."""
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        version, commit = None, None
    else:
        version = distribution.version
        commit = json.loads(distribution.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
        commit = commit and commit[:12]
    if (folder := _source_folder(name.replace("-", "_"))) and not (commit := _checkout(folder)):
        return f"{version or 'unreleased'} (source {source_digest(folder)[:12]})"
    return f"{version or 'unreleased'} (git {commit})" if commit else version


def machine_facts(device: str) -> dict[str, object]:
    """Describe the machine, for a measurement that needs no model."""
    system = f"macOS {macos_version()}" if macos_version() else f"{platform.system()} {platform.release()}"
    return {
        "device": device,
        "chip": chip(device),
        "system": f"{system} on {platform.machine()}, Python {platform.python_version()}",
        "versions": {name: package_version(name) for name in ("mlx", "mlx-lm")},
        "switches": switches_set("mlx-lm", {}),
    }


def runtime_source(runtime: str, folder: Path) -> Path:
    """Return the file, or the top-level package, that holds the factory of a `module:factory` runtime."""
    module = runtime.rpartition(":")[0]
    if module.endswith(".py"):
        found: str | None = str(folder / module) if (folder / module).is_file() else None
    else:
        top = module.partition(".")[0]
        spec = PathFinder.find_spec(top, [str(folder), str(Path.cwd())]) or util.find_spec(top)
        found = next(iter(spec.submodule_search_locations or ()), spec.origin) if spec else None
    if not found or not Path(found).exists():
        raise CacheOracleError(
            f"The runtime {runtime} needs the module {module}, which is neither in {folder} nor installed. "
            "Check its name, or add its folder to PYTHONPATH."
        )
    return Path(found)


def source_digest(source: Path) -> str:
    files = source.rglob("*.py") if source.is_dir() else [source]
    return digest_of({path.relative_to(source.parent).as_posix(): path for path in files})


def switches_set(runtime: str, named: Mapping[str, str]) -> dict[str, str]:
    """Return the switches that the user's environment sets: those of the runtime, and the named ones."""
    prefixes = _SWITCH_PREFIXES.get(runtime, _MLX_SWITCHES)
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if (name in named or (name.startswith(prefixes) and not _SECRET.search(name))) and _applied.get(name) != value
    }


def apply_switches(switches: Mapping[str, str]) -> None:
    """Set these switches, in place of those that an earlier run in this process set."""
    for name, value in _applied.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _applied.clear()
    _applied.update({name: value for name, value in switches.items() if name not in os.environ})
    os.environ.update(_applied)


def default_switch(name: str, value: str) -> None:
    """Set one more switch for this run, unless the user or the pin has set it."""
    if name not in os.environ:
        os.environ[name] = _applied[name] = value


def claim_switches(before: Mapping[str, str]) -> None:
    """Remember the switches that a runtime has set since `before`, so that a later run does not call them drift."""
    _applied.update({name: value for name, value in switches_set("", {}).items() if name not in before})


def users_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _applied.get(name) != value}


def _source_folder(module: str) -> Path | None:
    """Return the folder that the package is imported from, unless that is where packages are installed."""
    try:
        spec = util.find_spec(module)
    except ValueError:
        return None
    folder = Path(next(iter(spec.submodule_search_locations or ()), "site-packages")) if spec else None
    return None if folder is None or {"site-packages", "dist-packages"} & set(folder.parts) else folder


def _checkout(folder: Path) -> str | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}  # as in a hook
    git = partial(output_of, "git", folder=folder, environment=environment)
    if not git("ls-files", ".") or not (commit := git("rev-parse", "HEAD")):
        return None
    changes = git("diff", "--no-ext-diff", "--no-color", "HEAD", "--", ".")
    return commit[:12] + (f", modified {blake3(os.fsencode(changes)).hexdigest()[:8]}" if changes else "")
