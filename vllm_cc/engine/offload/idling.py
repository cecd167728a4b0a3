"""Pauses the engine's thread, so that the lanes that carry a restore get the GIL.

An engine that only waits for a restore spins. One that the host limits seldom lets go of the GIL.
"""

from typing import TYPE_CHECKING

from vllm_cc.bridge.kv.mover import Mover

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput

# The longest that this delays a request that arrives meanwhile.
_PAUSE_S = 0.005
# A long step, which waits for the GPU, lets this many pass anyway and is not paused.
_SLICES_A_STEP = 4
_LONGEST_PAUSE_OF_A_STEP_S = 0.003


class Idling:
    def __init__(self, vllm_config: "VllmConfig") -> None:
        # Data-parallel ranks may step together, and then one's pause would be everyone's.
        self._may_pause = vllm_config.parallel_config.data_parallel_size == 1
        self._steps_in_flight = vllm_config.max_concurrent_batches
        self._empty_steps = 0

    def before(self, step: "SchedulerOutput", mover: Mover | None) -> None:
        self._empty_steps = 0 if step.total_num_scheduled_tokens else self._empty_steps + 1
        if mover is None:
            return
        # Steps overlap, so the engine is idle only once every step in flight is an empty one.
        mover.channel.is_engine_idle = self._empty_steps > self._steps_in_flight
        if not self._may_pause:
            return
        if mover.channel.is_engine_idle:
            mover.pause_for_restore(_PAUSE_S)
        # Where copies stall launches, the step will wait for slices as it launches.
        elif step.total_num_scheduled_tokens and not mover.channel.copies_stall_launches:
            mover.pause_before_step(_SLICES_A_STEP, _LONGEST_PAUSE_OF_A_STEP_S)
