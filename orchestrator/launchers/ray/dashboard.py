"""The REST API of a cluster's dashboard: its Jobs API, and the files of its log API.

Ray's own client takes a second to import, and lets RAY_ADDRESS override its address.
"""

import glob
import hashlib
import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from orchestrator.errors import InputError
from orchestrator.storage.locations import Store

_LOCAL = "http://127.0.0.1:8265"
_TIMEOUTS = 5, 120


class Dashboard:
    def __init__(self, address: str) -> None:
        address = _LOCAL if address == "auto" else address.rstrip("/")
        self.address = address if "://" in address else f"http://{address}"
        if not self.address.startswith(("http://", "https://")):
            raise InputError(f"--address takes the dashboard's URL, such as {_LOCAL}")
        self.session = requests.Session()
        # A proxy cannot reach this machine's end of a tunnel, and must not see the token.
        self.session.trust_env = urlsplit(self.address).hostname not in ("127.0.0.1", "localhost")
        if token := _token():
            self.session.headers["Authorization"] = f"Bearer {token}"
        try:
            self.call("GET", "/api/jobs/none", may_lack=True)
        except PermissionError:
            raise InputError(
                f"{self.address} refused the token. It is read from RAY_AUTH_TOKEN, "
                f"RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token, and must be the cluster's"
            ) from None
        except OSError:
            raise InputError(
                f"no Ray dashboard answers at {self.address}. `ray dashboard cluster.yaml` opens "
                f"a tunnel to it at {_LOCAL}"
            ) from None

    def call(
        self, method: str, path: str, *, may_lack: bool = False, **options: Any
    ) -> requests.Response:
        response = self.session.request(method, self.address + path, timeout=_TIMEOUTS, **options)
        if response.ok or (may_lack and response.status_code == 404):
            return response
        reason = response.text.strip().rpartition("\n")[2]
        kind: type[OSError] = PermissionError if response.status_code in (401, 403) else OSError
        kind = FileNotFoundError if "A file is not found" in reason else kind
        raise kind(f"{self.address} answered {response.status_code}: {reason}")

    def start_job(
        self,
        job: str,
        entrypoint: str,
        archive: bytes,
        env: dict[str, str],
        metadata: dict[str, str],
    ) -> None:
        package = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:16]}.zip"
        self.call("PUT", f"/api/packages/gcs/{package}", data=archive)
        runtime_env = {"working_dir": f"gcs://{package}", "env_vars": env}
        body = {"submission_id": job, "entrypoint": entrypoint, "metadata": metadata}
        self.call("POST", "/api/jobs/", json={**body, "runtime_env": runtime_env})

    def job(self, job: str) -> dict[str, Any]:
        response = self.call("GET", f"/api/jobs/{quote(job, safe='')}", may_lack=True)
        if not response.ok:
            raise InputError(f"{self.address} has no job '{job}'; `list --address` shows its jobs")
        return dict(response.json())

    def jobs(self) -> list[dict[str, Any]]:
        return list(self.call("GET", "/api/jobs/").json())

    def job_log(self, job: str) -> str:
        return str(self.call("GET", f"/api/jobs/{job}/logs").json()["logs"])

    def stop_job(self, job: str) -> None:
        self.call("POST", f"/api/jobs/{job}/stop")


@dataclass(frozen=True)
class LogFolder(Store):
    dashboard: Dashboard
    node: str

    def read(self, key: str) -> Iterator[bytes]:
        # A file that is not there may come as an empty one, and a record is never empty.
        has_content = yield from self._content(key)
        if not has_content and (key.endswith(".json") or not self._matches(glob.escape(key))):
            raise FileNotFoundError(f"the cluster's head has no {key}")

    def files(self, prefix: str) -> dict[str, str]:
        return dict.fromkeys(self._matches(f"{glob.escape(prefix)}/**/*"), "")

    def _content(self, key: str) -> Generator[bytes, None, bool]:
        """Returns whether there was any."""
        query, chunk = {"node_id": self.node, "filename": key, "lines": -1}, b""
        with self.dashboard.call("GET", "/api/v0/logs/file", params=query, stream=True) as response:
            for chunk in response.iter_content(1 << 20):
                yield chunk
        return bool(chunk)

    def _matches(self, pattern: str) -> list[str]:
        query = {"node_id": self.node, "glob": pattern}
        kinds = self.dashboard.call("GET", "/api/v0/logs", params=query).json()["data"]["result"]
        return [name for names in kinds.values() for name in names if not name.endswith("/")]


def _token() -> str | None:
    """Where Ray itself looks."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    with suppress(FileNotFoundError):
        file = os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token"
        return Path(file).read_text(encoding="utf-8").strip()
    return None
