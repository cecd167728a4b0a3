"""A vLLM plugin that plants the fault that FAULT names."""

import functools
import os
import threading
import time
from pathlib import Path


def plant():
    fault = os.environ["FAULT"]
    if fault == "stale":
        skip_uploads_wrongly()
    elif fault == "no refusals":
        lift_refusals()
    elif fault.startswith("slow "):
        never_finish(fault.removeprefix("slow "))
    else:
        break_downloads()


def skip_uploads_wrongly():
    """Sampling values count as unchanged once they have been sent."""
    from vllm_cc.bridge.uploads import Mirror

    update = Mirror.update

    def update_unless_sent(self, values):
        if self._sent and values.dtype.kind == "f":
            self._sent = values.tobytes()
        update(self, values)

    Mirror.update = update_unless_sent


def lift_refusals():
    """The CPU preview refuses all pooling and speculation, though a tiny Llama's do run."""
    from vllm.platforms import current_platform

    assert current_platform.is_cpu()
    from vllm_cc.engine.cpu_preview import platform

    platform._refuse_what_needs_kernels = lambda config: None


def never_finish(method):
    """Holds the worker in that part of start-up, as a large model would."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        from vllm.v1.worker.cpu_worker import CPUWorker as Worker
    else:
        from vllm.v1.worker.gpu_worker import Worker

    @functools.wraps(getattr(Worker, method))
    def stay(*args, **named):
        print(f"held in {method}", flush=True)
        while True:
            time.sleep(0.1)

    setattr(Worker, method, stay)


def break_downloads():
    """Once FAULT_ARMED exists."""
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
