"""Decides who may use the server: anyone with the token or, without one, only this machine."""

import hmac
from functools import lru_cache
from ipaddress import ip_address

from fastapi import HTTPException, Request

from orchestrator.errors import InputError

TOKEN_VARIABLE = "ORCHESTRATOR_TOKEN"
_SHORTEST_TOKEN = 16
_MAKING_A_TOKEN = f"export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"


def require_safe_binding(host: str, token: str | None) -> None:
    """Refuse to listen beyond this machine without a token that is hard to guess."""
    if not token and not _is_loopback(host):
        raise InputError(
            f"other machines could reach {host or 'every address'}, so the server needs a token; "
            f"set one, as with: {_MAKING_A_TOKEN}"
        )
    if token and (len(token) < _SHORTEST_TOKEN or not token.isascii() or token.split() != [token]):
        raise InputError(
            f"the token needs {_SHORTEST_TOKEN} or more ASCII characters, and no spaces; make "
            f"one with: {_MAKING_A_TOKEN}"
        )


def require_access(request: Request, token: str | None) -> None:
    """Refuse a request without the token or, if there is none, one that is not local."""
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())):
            problem = "send the server's token in the header Authorization: Bearer TOKEN"
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        return
    # A web page can point a name of its own at 127.0.0.1, but that name stays in this header.
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not (_is_loopback(name) and _is_loopback(request.client.host if request.client else "::1")):
        problem = f"without a token in {TOKEN_VARIABLE}, this server answers only as localhost"
        raise HTTPException(403, problem)


@lru_cache
def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
