import subprocess
from pathlib import Path

HEALTHY = {"INIT": 0, "SHUTDOWN": 0, "SETTINGS": 0, "STATE": 0}


def build_nvml(folder, **macros):
    """The variables under which a process loads this machine's NVML. None drops a function."""
    defined = [
        f"-D{name}={value}" for name, value in (HEALTHY | macros).items() if value is not None
    ]
    source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", *defined, source, "-o", library], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
