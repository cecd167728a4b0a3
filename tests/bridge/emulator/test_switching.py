"""One running process under one profile after another."""

import subprocess
import sys

from tests.bridge.emulator.driver import Driver, seconds
from tests.bridge.emulator.harness import run_on_stand_in, write_profile

TOLL_S = 0.3


def test_a_running_process_pays_the_new_profiles_costs_and_keeps_its_ledger(tmp_path):
    dear = write_profile(tmp_path, toll_us=TOLL_S * 1e6, async_pageable_bytes=0)
    result = run_on_stand_in(sys.executable, __file__, "switch", dear)
    assert result.returncode == 0, result.stderr


def switch(dear):
    from vllm_cc.bridge.emulator.environment import emulation
    from vllm_cc.policy.profile import load_profile

    with emulation(load_profile("h200")) as emulated:
        command = [sys.executable, __file__, "upload", emulated.ledger]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen(command, env=emulated.environment, **pipes) as child:
            assert child.stdout.readline() == "ready\n"
            emulated.switch_to(load_profile(dear))
            took, uploads = child.communicate("go\n")[0].split()
    assert float(took) >= TOLL_S and uploads == "2"


def upload(ledger):
    driver = Driver(ledger)
    driver.upload(8)
    print("ready", flush=True)
    input()
    print(seconds(driver.upload, 8), driver.ledger.uploads.count)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
