"""Runs the emulated command as if it had been started directly."""

import os
import signal
from collections.abc import Mapping, Sequence

from vllm_cc.errors import CcError

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_SENT_BY_KERNEL = 0x80


def run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit code, or 128 plus the signal that ended it. Needs a single thread."""
    awaited = _FORWARDED | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit code would be discarded
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        pid = _spawn(command, environment, mask)
        while True:
            received = signal.sigtimedwait(awaited, 1)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
            if received and received.si_signo in _FORWARDED and not _is_keystroke(received):
                os.kill(pid, received.si_signo)
    finally:
        while signal.sigtimedwait(awaited, 0):
            continue  # these were meant for the command, which has ended
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _is_keystroke(received: signal.struct_siginfo) -> bool:
    """The terminal sends Ctrl-C to the command as well, and a second one means "abort" to many."""
    return received.si_code == _SENT_BY_KERNEL and received.si_signo != signal.SIGHUP


def _spawn(command: Sequence[str], environment: Mapping[str, str], mask: set[int]) -> int:
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        return os.posix_spawnp(
            command[0], list(command), environment, setsigmask=mask, setsigdef=ignored_by_python
        )
    except OSError as error:
        raise CcError(f"cannot run {command[0]}: {error.strerror}") from None
