"""In an API server: the routes that give the manifest and the report."""

import asyncio
import functools
import secrets
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from vllm.logger import init_logger

from vllm_cc.attest import form, quoting, require_extra
from vllm_cc.attest.throttle import Busy, Throttle
from vllm_cc.engine.attest import manifest, seams
from vllm_cc.engine.attest.options import Options
from vllm_cc.errors import CcError
from vllm_cc.host.watchdog import read_machine
from vllm_cc.policy.settings import parse_bool

logger = init_logger("vllm.cc")

_INTERVAL_S = 1.0
_WAITING_PLACES = 8
_TIMEOUT_S = 90.0
_HEADERS = {"Cache-Control": "no-store"}


@functools.cache
def install(options: Options) -> None:
    if not options.manifest_only:
        # Now, and not after minutes of loading.
        require_extra(only_to_sign=True)
        quoting.find_source(options.quote_source)
        if options.tls_certificate:
            _tls_key_reader(options.tls_certificate, can_change=False)
    seams.SERVE_HTTP.wrap(functools.partial(_serve_http, options))


async def _serve_http(
    options: Options,
    original: Callable[..., Awaitable[object]],
    app: FastAPI,
    *rest: object,
    **named: object,
) -> object:
    state = app.state
    ask = state.engine_client.engine_core.call_utility_all_async
    try:
        engines = await ask("collective_rpc", manifest.WORKER_METHOD, None, (), None)
    except Exception as error:
        raise CcError(
            f"a worker did not say what it loaded. Give every node `--cc-attest`: {error}"
        ) from None
    routes = Routes(manifest.lasting_part(state, [each for ranks in engines for each in ranks]))
    if not options.manifest_only:
        # The pacer reloads its certificate whenever the file changes.
        own, proxy = state.args.ssl_certfile, options.tls_certificate
        can_change = bool(proxy or state.args.enable_ssl_refresh)
        tls_key = _tls_key_reader(proxy or (Path(own) if own else None), can_change)
        routes.start_attesting(quoting.find_source(options.quote_source), tls_key)
        app.add_api_route(form.REPORT_PATH, routes.report, methods=["GET"])
    app.add_api_route(form.MANIFEST_PATH, routes.manifest, methods=["GET"])
    return await original(app, *rest, **named)


def _tls_key_reader(certificate: Path | None, can_change: bool) -> Callable[[], bytes] | None:
    from vllm_cc.attest.attester import read_tls_key

    if certificate is None:
        return None
    first = read_tls_key(certificate)
    return functools.partial(read_tls_key, certificate) if can_change else lambda: first


class Routes:
    def __init__(self, lasting: dict[str, Any]) -> None:
        self._lasting = lasting
        self._throttle = Throttle(_INTERVAL_S, _WAITING_PLACES)

    def start_attesting(self, source: Path, tls_key: Callable[[], bytes] | None) -> None:
        """Makes one report, so that a server whose hardware gives no evidence does not start."""
        from vllm_cc.attest.attester import Attester

        self._attester, self._tls_key = Attester(source), tls_key
        self._make_report(secrets.token_bytes(form.NONCE_BYTES), binds_tls=True)
        if tls_key is None:
            logger.warning(
                "Attestation reports bind no TLS key, so a client can't tell that its connection "
                "ends in this VM. Give --ssl-certfile or --cc-attest-tls-cert."
            )

    async def manifest(self) -> Response:
        return await self._answer(self._make_manifest)

    async def report(self, request: Request) -> Response:
        query = request.query_params
        try:
            text = query.get("nonce", secrets.token_hex(form.NONCE_BYTES))
            nonce = form.parse_hex(text, "nonce", form.NONCE_BYTES)
            binds_tls = parse_bool(query.get("include_tls_fingerprint") or "false")
            if (query.get("signing_algo") or "ed25519").lower() != "ed25519":
                raise CcError("signing_algo must be ed25519")
        except CcError as error:
            return _error(HTTPStatus.BAD_REQUEST, str(error))
        return await self._answer(functools.partial(self._make_report, nonce, binds_tls))

    async def _answer(self, make: Callable[[], str]) -> Response:
        try:
            content = await asyncio.wait_for(self._throttle.run(make), _TIMEOUT_S)
        except Busy:
            return _error(HTTPStatus.TOO_MANY_REQUESTS, "too many reports are being asked for")
        except (CcError, TimeoutError) as error:
            logger.error("No attestation report: %s", str(error) or "the hardware did not answer")
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, "the evidence could not be collected")
        return Response(content, media_type="application/json", headers=_HEADERS)

    def _make_manifest(self) -> str:
        return form.canonical(manifest.with_this_node(self._lasting, read_machine()))

    def _make_report(self, nonce: bytes, binds_tls: bool) -> str:
        tls_key = self._tls_key() if binds_tls and self._tls_key else None
        name = self._lasting["model_names"][0]
        return form.canonical(self._attester.report(nonce, name, self._make_manifest(), tls_key))


def _error(status: HTTPStatus, message: str) -> Response:
    body = {"error": {"message": message, "type": status.phrase, "code": status.value}}
    retry = {} if status is HTTPStatus.BAD_REQUEST else {"Retry-After": str(_WAITING_PLACES)}
    return JSONResponse(body, status.value, headers=_HEADERS | retry)
