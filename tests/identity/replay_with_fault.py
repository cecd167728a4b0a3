"""A replay whose uploader takes some changed sampling values for unchanged."""

import itertools

from benchmarks.identity import replay


def plant_fault():
    from vllm_cc.bridge.uploads import Mirror

    update, calls = Mirror.update, itertools.count()

    def update_or_skip_wrongly(self, values):
        if self._sent and values.dtype.kind == "f" and next(calls) % 3 == 0:
            self._sent = values.tobytes()
        update(self, values)

    Mirror.update = update_or_skip_wrongly


if __name__ == "__main__":
    run_script = replay.replay
    replay.replay = lambda *args: (plant_fault(), run_script(*args))[1]
    replay.main()
