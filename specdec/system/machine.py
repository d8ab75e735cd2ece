"""Names this machine's hardware."""

import functools
import os
import platform
import subprocess
from pathlib import Path

PACKAGES = ("specdec", "mlx", "mlx-lm", "transformers", "numpy")  # records name their versions


@functools.cache
def describe_hardware() -> str:
    """The processor and its core count. It names no host and no user."""
    return f"{_processor() or platform.machine()}, {os.cpu_count()} cores"


def _processor() -> str:
    try:
        if platform.system() == "Darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return ""
    fields = (line.partition(":") for line in first.splitlines())
    info = {key.strip(): value.strip() for key, _, value in fields}
    if "model name" in info and "cpu family" in info:
        # A virtual machine often gives one name to several generations.
        return f"{info['model name']} (family {info['cpu family']}, model {info.get('model')})"
    return " ".join(info[key] for key in ("CPU implementer", "CPU part") if key in info)
