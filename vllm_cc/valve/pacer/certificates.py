"""The certificate that new connections get. Those already open keep theirs."""

import asyncio
import contextlib
import logging
import ssl
from pathlib import Path

from vllm_cc.errors import CcError

log = logging.getLogger(__name__)

_POLL_INTERVAL = 1.0


class Certificates:
    def __init__(self, certificate: Path, key: Path) -> None:
        self._certificate = certificate
        self._key = key
        self._reload_is_asked = asyncio.Event()
        self._seen = self._stamps()
        self.context = self._load()

    def reload_soon(self) -> None:
        self._reload_is_asked.set()

    async def watch(self) -> None:
        """Reload when a file changes or when asked. Files are read off the clock's thread."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL):
                    await self._reload_is_asked.wait()
            stamps = await asyncio.to_thread(self._stamps)
            if stamps == self._seen and not self._reload_is_asked.is_set():
                continue
            self._seen = stamps
            self._reload_is_asked.clear()
            try:
                self.context = await asyncio.to_thread(self._load)
            except CcError as error:
                log.warning("keeping the previous certificate: %s", error)
            else:
                log.info("reloaded the certificate")

    def _stamps(self) -> list[tuple[int, int, int]]:
        try:
            stats = [self._certificate.stat(), self._key.stat()]
        except OSError:
            return []
        return [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in stats]

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_COMPRESSION | ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        try:
            # OpenSSL doesn't say which of the two it couldn't open.
            for path in (self._certificate, self._key):
                path.open("rb").close()
            context.load_cert_chain(self._certificate, self._key, self._refuse_passphrase)
        except ssl.SSLError as error:
            raise CcError(
                f"{self._certificate} and {self._key} are not a PEM certificate and its key"
                + (f" ({error.reason})" if error.reason else "")
            ) from None
        except OSError as error:
            raise CcError(f"can't read {error.filename}: {error.strerror}") from None
        return context

    def _refuse_passphrase(self) -> str:
        raise CcError(f"{self._key} needs a passphrase; give a key that has none")
