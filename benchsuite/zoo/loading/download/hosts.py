"""Finds the hosts that cannot be reached. Without a network, the retries of each file would take minutes."""

import time
from collections.abc import Callable
from urllib.parse import urljoin

from benchsuite.zoo.loading.download.errors import UnreachableError, host_of, what_happened

CONNECT_TIMEOUT_S = 4
PAUSE_S = 0.5


class Hosts:
    def __init__(self) -> None:
        self._problems: dict[str, str | None] = {}

    def require(self, url: str, ask: Callable[[str], object]) -> None:
        """`ask` sends one request. Any answer is enough, even an error."""
        host = host_of(url)
        if host not in self._problems:
            self._problems[host] = _problem_of(url, ask)
        if problem := self._problems[host]:
            raise UnreachableError(f"{host} {problem}")

    def check_again(self, url: str) -> None:
        """After a failed download, because the host may have stopped since it answered."""
        self._problems.pop(host_of(url), None)


def _problem_of(url: str, ask: Callable[[str], object]) -> str | None:
    """Asks for two different pages, so that one slow or lost answer does not count against the whole host."""
    for page, pause_s in ((urljoin(url, "/"), 0), (url, PAUSE_S)):
        time.sleep(pause_s)
        try:
            ask(page)
        except Exception as error:
            problem = what_happened(error)
        else:
            return None
    return problem
