"""The WebSocket endpoint that agents dial. A worker is whoever its certificate says; no message carries a name."""

import ssl
from collections.abc import Awaitable, Callable
from functools import lru_cache

import msgspec
from aiohttp import web

from hasched.controller.workers.hub import Hub
from hasched.controller.workers.liveness import CertifiedNode
from hasched.model.hostpools import KEY_PREFIX
from hasched.model.link import MAX_MESSAGE, Up
from hasched.node import pki
from hasched.node.channel import Channel

_decoder: msgspec.msgpack.Decoder[Up] = msgspec.msgpack.Decoder(Up)
_key_id = lru_cache(maxsize=8192)(pki.key_id)


def peer_of(request: web.BaseRequest) -> CertifiedNode | None:
    """The node at the other end of a connection with mutual TLS."""
    tls = request.get_extra_info("ssl_object")
    certificate = tls.getpeercert() if tls else None
    if not certificate or not (identity := pki.identity_of(certificate)):
        return None
    expires = ssl.cert_time_to_seconds(certificate["notAfter"])
    key = KEY_PREFIX * pki.is_pooled(certificate) + _key_id(tls.getpeercert(binary_form=True))
    return CertifiedNode(identity.role, identity.name, key, expires)


def link_handler(hub: Hub) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle(request: web.Request) -> web.StreamResponse:
        peer = peer_of(request)
        if peer is None or peer.role != "worker":
            error = {"code": "forbidden", "message": "this route needs a worker's certificate"}
            return web.json_response({"error": error}, status=403)
        socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE, compress=False)
        try:
            await socket.prepare(request)
        except ConnectionError:
            # The agent gave up waiting, and dials again.
            return web.Response(status=503)
        async with Channel(socket, _decoder) as channel:
            await hub.serve(peer, channel)
        return socket

    return handle
