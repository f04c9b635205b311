"""Calls to the run's servers."""

import http.client
import json
import random
from contextlib import closing
from typing import Any

from tests.chaos.log import Misanswered, note
from tests.chaos.plan import load_setting

# Beyond the time that a request asks the server to wait.
TIMEOUT = 2


class NoAnswer(Exception):
    """The request may or may not have taken effect."""


class Client:
    def __init__(self, token: str) -> None:
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._setting = load_setting()

    def post(self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None) -> Any:
        """Asks either server. Gives None for an empty answer, and for the refusal of a stale token."""
        timeout = TIMEOUT + body.get("wait_secs", 0)
        port = random.choice(self._setting.server_ports)
        server = http.client.HTTPConnection(self._setting.server_host, port, timeout=timeout)
        try:
            with closing(server):
                server.request("POST", f"/api/v1{path}", json.dumps(body), self._headers | (headers or {}))
                response = server.getresponse()
                text = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise NoAnswer from error
        if response.status in (204, 409):
            return None
        if response.status in (200, 201):
            return json.loads(text)
        if response.status != 503:
            note(Misanswered(f"POST {path} got {response.status}: {text.decode()}"))
        raise NoAnswer


def job_number(uuid: str) -> int:
    return int(uuid.rpartition("-")[2], 16)
