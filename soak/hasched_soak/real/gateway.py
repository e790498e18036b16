"""Requests to one named controller over HTTP, with no retries and no search for the leader."""

from collections.abc import Mapping

import aiohttp
import msgspec

from hasched_soak.clients import ApiAnswer, ApiRequest, NoAnswer


class HttpGateway:
    def __init__(self, urls: Mapping[str, str], token: str, timeout: float) -> None:
        self._urls = urls
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=timeout),
        )

    async def send(self, controller: str, request: ApiRequest) -> ApiAnswer:
        try:
            async with self._session.request(
                request.method,
                self._urls[controller] + request.path,
                params=request.query,
                data=None if request.body is None else msgspec.json.encode(request.body),
                headers=({"Idempotency-Key": request.key} if request.key else {})
                | ({"Authorization": f"Bearer {request.token}"} if request.token else {}),
            ) as response:
                return ApiAnswer(response.status, msgspec.json.decode(await response.read()))
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            # Even a refused connection may follow a first try, which the library repeats by itself.
            raise NoAnswer(str(error) or type(error).__name__) from None

    async def close(self) -> None:
        await self._session.close()
