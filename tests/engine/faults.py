"""A vLLM plugin that breaks downloads, in the way that FAULT names, once FAULT_ARMED exists."""

import os
import threading
from pathlib import Path


def plant():
    from vllm_cc.bridge.port import HostPort

    copy_out, armed = HostPort.copy_out, Path(os.environ["FAULT_ARMED"])

    def faulty_copy_out(*args):
        if not armed.exists():
            return copy_out(*args)
        if os.environ["FAULT"] == "stuck":
            threading.Event().wait()
        raise OSError("the secure channel broke")

    HostPort.copy_out = faulty_copy_out


def install(folder):
    """Makes this module a vLLM plugin for whoever has `folder` on their path."""
    metadata = folder / "faults-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: faults\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[vllm.general_plugins]\nfaults = faults:plant\n")
    (folder / "faults.py").write_text(Path(__file__).read_text())
