"""Validates connection options and converts them to the arguments of an httpx client."""

from __future__ import annotations

import functools
import os
import re
import ssl
from typing import Any

import httpx

from ._options import ConnectionOptions, split_options

CONNECT_TIMEOUT_S = 10
# Must be below the server's idle connection timeout of 30 seconds.
KEEP_ALIVE_TIMEOUT_S = 20
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class Endpoint:
    def __init__(self, options: ConnectionOptions) -> None:
        if unknown := split_options(options)[1]:
            raise TypeError(f"unknown connection options: {', '.join(unknown)}")
        self._options = options
        self.retries = options.get("retries", 5)
        self.http_timeout_s = options.get("http_timeout_s", 60)
        self.url = (options.get("url") or os.environ.get("CELLBLOCK_URL", "")).rstrip("/")
        self._token = options.get("token") or os.environ.get("CELLBLOCK_TOKEN", "")
        if not self.url:
            if options.get("token"):
                raise ValueError("a token requires a server URL: pass url= or set CELLBLOCK_URL")
        elif not re.match(r"https?://[^/]", self.url):
            raise ValueError("url must be an HTTP(S) URL, such as http://127.0.0.1:8700")
        elif not self._token:
            raise ValueError("a token is required: pass token= or set CELLBLOCK_TOKEN")
        elif not re.fullmatch(r"[!-~]+", self._token):
            raise ValueError("the token must be printable ASCII, with no space or line break")

    def set_server(self, url: str, token: str) -> None:
        # Other threads take a non-empty `url` to mean that the token is set too.
        self._token = token
        self.url = url

    def build_timeout(self, read_timeout_s: float | None) -> httpx.Timeout:
        connect_timeout_s = min(CONNECT_TIMEOUT_S, self.http_timeout_s)
        return httpx.Timeout(self.http_timeout_s, connect=connect_timeout_s, read=read_timeout_s)

    @functools.cached_property
    def client_options(self) -> dict[str, Any]:
        overrides = dict(self._options.get("httpx_options", {}))
        headers = httpx.Headers(overrides.pop("headers", None))
        headers["authorization"] = f"Bearer {self._token}"
        return {
            "headers": headers,
            "verify": self._create_tls_context(),
            "timeout": self.build_timeout(self.http_timeout_s),
            # No `max_connections`: running cells could exhaust the pool and block an interrupt.
            "limits": httpx.Limits(
                max_keepalive_connections=20, keepalive_expiry=KEEP_ALIVE_TIMEOUT_S
            ),
            # A loopback server's token must not be sent to HTTP_PROXY.
            "trust_env": httpx.URL(self.url).host not in LOOPBACK_HOSTS,
            **overrides,
        }

    def _create_tls_context(self) -> ssl.SSLContext:
        verify, cert = self._options.get("verify", True), self._options.get("cert")
        if self.url.startswith("http:"):
            # Unused for plain HTTP. httpx's default context takes tens of milliseconds to load.
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if isinstance(verify, bool | ssl.SSLContext):
            context = httpx.create_ssl_context(verify)
        else:
            context = ssl.create_default_context(cafile=verify)
        if cert is not None:
            context.load_cert_chain(*(cert if isinstance(cert, tuple) else (cert,)))
        return context
