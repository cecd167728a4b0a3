"""The program that an `@emulated` test runs, and its view of the stand-in driver."""

import ctypes
import runpy
import sys
import time
import traceback
from ctypes import byref, c_int, c_uint64

from vllm_cc.bridge.emulator.ledger import read_ledger

HOST, DEVICE, UNIFIED = 1, 2, 4
PER_THREAD = 2
NOT_READY, NOT_SUPPORTED = 600, 801
MB = 10**6


def words(*values):
    """Any of the driver's structures, whose small fields are all padded to eight bytes."""
    return (c_uint64 * len(values))(*values)


def invoke(function, *arguments):
    return function(*(c_uint64(item) if isinstance(item, int) else item for item in arguments))


def seconds(action, *arguments):
    start = time.monotonic()
    action(*arguments)
    return time.monotonic() - start


class Driver:
    """`driver.cuName(...)` asserts success; `status` returns the code instead."""

    def __init__(self, ledger):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.library.stand_in_last_symbol.restype = ctypes.c_char_p
        self.library.stand_in_last_argument.restype = c_uint64
        self.ledger_path = ledger
        self.primary = self.new("cuDevicePrimaryCtxRetain", 0)
        self.cuCtxSetCurrent(self.primary)
        self.stream = self.new("cuStreamCreate", 1)
        self.device = self.new("cuMemAlloc_v2", 1000 * MB)
        self.pinned = self.new("cuMemHostAlloc", 1000 * MB, 0)
        self._buffer = ctypes.create_string_buffer(64)
        self.pageable = ctypes.addressof(self._buffer)

    def __getattr__(self, symbol):
        def checked(*arguments):
            status = self.status(symbol, *arguments)
            assert status == 0, f"{symbol} returned {status}"

        return checked

    def status(self, symbol, *arguments):
        return invoke(self.library[symbol], *arguments)

    def new(self, symbol, *arguments):
        handle = c_uint64()
        getattr(self, symbol)(byref(handle), *arguments)
        return handle.value

    def look_up(self, name, version, flags=0):
        address = c_uint64()
        self.cuGetProcAddress_v2(name.encode(), byref(address), version, flags, None)
        return ctypes.CFUNCTYPE(c_int)(address.value)

    def variable(self, name):
        return c_int.in_dll(self.library, f"stand_in_{name}")

    def last_call(self, argument_count):
        arguments = [self.library.stand_in_last_argument(index) for index in range(argument_count)]
        return self.library.stand_in_last_symbol().decode(), arguments

    def keep_busy(self, stream, duration):
        self.status("stand_in_keep_busy", stream, int(duration * 1e9))

    def is_busy(self, stream):
        return self.status("cuStreamQuery", stream) == NOT_READY

    def upload(self, size, source=None, stream=None):
        self.cuMemcpyHtoDAsync_v2(self.device, source or self.pinned, size, stream or self.stream)

    def download(self, size, stream=None):
        self.cuMemcpyDtoHAsync_v2(self.pinned, self.device, size, stream or self.stream)

    def launch(self, function, extra=None):
        self.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, self.stream, None, extra)

    def capture(self, action):
        graph = c_uint64()
        self.cuStreamBeginCapture_v2(self.stream, 0)
        action()
        self.cuStreamEndCapture(self.stream, byref(graph))
        return graph.value

    @property
    def ledger(self):
        return read_ledger(self.ledger_path)

    @property
    def crossed(self):
        """Count and bytes of the uploads, then of the downloads."""
        uploads, downloads = self.ledger.uploads, self.ledger.downloads
        return uploads.count, uploads.bytes, downloads.count, downloads.bytes


if __name__ == "__main__":
    file, name, ledger = sys.argv[1:]
    try:
        runpy.run_path(file)[name].scenario(Driver(ledger))
    except AssertionError as error:
        report = traceback.TracebackException.from_exception(error, capture_locals=True)
        del report.stack[0]
        sys.exit("".join(report.format()))
