"""`dsgdam fleet gate`: a reverse proxy that exposes only a SuperLink's Fleet API.

Flower serves nodes and users on one port and does not authenticate users, so any client of that
port could run code on every device. The SuperLink therefore listens on loopback, and the proxy
forwards only Fleet API requests, which the SuperLink accepts only from registered nodes.
"""

import re
import socket
import ssl
from pathlib import Path

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.address import CONTROL_ADDRESS, Address
from flower_dsgdam.runtime.bundle import CERTIFICATE_FILE, KEY_FILE, read_credentials

FLEET_API_PATTERN = re.compile(r"/v1/fleet/[a-z-]+")
FORBIDDEN_MESSAGE = (
    f"This port is for SuperNodes. Run flwr on the SuperLink's host, against {CONTROL_ADDRESS}."
)


def serve_proxy(credentials_directory: Path, bind_address: Address) -> None:
    """Serve with the SuperLink's certificate until SIGINT or SIGTERM."""
    root_certificates = read_credentials(credentials_directory).root_certificates
    tls_context = ssl.create_default_context(cadata=root_certificates.decode())
    client = httpx.AsyncClient(
        base_url=f"https://{CONTROL_ADDRESS}", verify=tls_context, timeout=None, trust_env=False
    )

    async def forward_request(request: Request) -> Response:
        if not FLEET_API_PATTERN.fullmatch(path := request.scope["path"]):
            return PlainTextResponse(FORBIDDEN_MESSAGE, httpx.codes.FORBIDDEN)
        try:
            response = await client.post(
                path, content=request.stream(), headers=request.headers.raw
            )
        except httpx.TransportError:
            # A SuperNode retries after this status code.
            return PlainTextResponse("The SuperLink is unreachable.", httpx.codes.BAD_GATEWAY)
        return Response(response.content, response.status_code, response.headers)

    family = socket.AF_INET6 if ":" in bind_address.host else socket.AF_INET
    try:
        listener = socket.create_server((bind_address.host, bind_address.port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {bind_address} ({error.strerror}); free the port or choose another."
        ) from error
    config = uvicorn.Config(
        Starlette(routes=[Route("/{path:path}", forward_request, methods=["POST"])]),
        ssl_certfile=credentials_directory / CERTIFICATE_FILE,
        ssl_keyfile=credentials_directory / KEY_FILE,
        access_log=False,
        server_header=False,
        date_header=False,
    )
    uvicorn.Server(config).run([listener])
