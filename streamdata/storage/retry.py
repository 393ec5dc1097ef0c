"""Which remote failures are worth another try, when, and what to say in the end."""

import logging
import os
import random
from collections.abc import Iterable
from concurrent.futures import CancelledError

from streamdata.errors import DataError, NotFoundError, ShardError, StorageError
from streamdata.storage import cancellation
from streamdata.storage.transport import ObjectChanged
from streamdata.storage.urls import redact

_FIRST_WAIT, _LONGEST_WAIT = 0.05, 20.0
_BOTOCORE_MISTAKES = ("ProfileNotFound", "ConfigNotFound", "ConfigParseError", "NoRegionError")

_log = logging.getLogger("streamdata")
_jitter = random.SystemRandom()  # Leaves the user's generator alone, and differs between ranks.


class AccessDenied(StorageError):
    pass


class Retries:
    """The failures in a row of one operation on one URL."""

    def __init__(self, shown: str, secrets: Iterable[str]) -> None:
        self._shown, self._secrets = shown, secrets
        self._attempts = int(os.environ.get("STREAMDATA_ATTEMPTS") or 12)
        self.failures = 0

    def wait_or_raise(self, error: Exception) -> None:
        """Call this outside the `except` block, so that no error keeps the original and its secrets."""
        if isinstance(error, DataError | CancelledError):
            raise error
        shown, status, cause = self._shown, _status_of(error), self._describe(error)
        if isinstance(error, ObjectChanged):
            raise ShardError.of(shown, "changed while it was in use", "Start again to read the new version")
        if status in (404, 410):
            raise NotFoundError(f"{shown} does not exist (404).", "Check the URL.")
        if status in (401, 403):
            remedy = "Check the credentials in storage_options or the environment, or the URL's signature."
            raise AccessDenied(f"Access to {shown} is denied ({status}): {cause}", f"{remedy}")
        is_mistake = isinstance(error, ValueError | TypeError) or type(error).__name__ in _BOTOCORE_MISTAKES
        if is_mistake or (400 <= status < 500 and status not in (408, 429)):
            raise StorageError(f"Cannot read {shown}: {cause}", "Check the URL and storage_options.")
        self.failures += 1
        if self.failures >= self._attempts:
            raise StorageError(
                f"Cannot read {shown}: {self.failures} attempts in a row failed, the last with {cause}",
                "Check the server and the network, or raise STREAMDATA_ATTEMPTS or STREAMDATA_TIMEOUT.",
            )
        backoff = _FIRST_WAIT * 2 ** min(self.failures - 1, 16) * _jitter.uniform(1, 1.5)
        wait = min(_LONGEST_WAIT, max(backoff, _retry_after(error)))
        _log.info("Trying %s again in %.1f s, after %s", shown, wait, cause)
        cancellation.pause(wait)

    def _describe(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        for secret in self._secrets:
            text = text.replace(secret, "")
        return redact(text)


def _status_of(error: Exception) -> int:
    """The HTTP status behind an error of requests, s3fs, gcsfs or huggingface_hub; 0 if there is none."""
    for link in (error, error.__cause__):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(link, "code", None)
        if isinstance(status, int) and status >= 400:
            return status
    if isinstance(error, FileNotFoundError):
        return 404
    forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    return 403 if forbidden or "Credential" in type(error).__name__ else 0


def _retry_after(error: Exception) -> float:
    seconds = getattr(getattr(error, "response", None), "headers", {}).get("Retry-After", "")
    return float(seconds) if seconds.isdigit() else 0
