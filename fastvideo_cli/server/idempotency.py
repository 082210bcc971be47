"""What tells a retried request from another one that has the same `Idempotency-Key`."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fastvideo_cli.server.errors import ApiError
from fastvideo_cli.server.fields import Value
from fastvideo_cli.server.store import StoredJob


@dataclass(frozen=True)
class Submission:
    """A request for a new job."""

    key: str | None
    digest: str
    prompt: str

    @classmethod
    def of(cls, key: str | None, fields: Iterable[tuple[str, Value]]) -> "Submission":
        """Hash the fields as they were sent, so that a retry still matches on a server with other defaults."""
        values: dict[str, list[str]] = defaultdict(list)
        for name, value in fields:
            text = value if isinstance(value, str) else hashlib.sha256(value).hexdigest()
            values[name.removesuffix("[]")].append(text)
        digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
        return cls(key, digest, prompt="".join(values["prompt"]))

    def check_made(self, job: StoredJob) -> None:
        """Raise unless `job` is of this request. A job that was stored in format 1 has no digest to go by."""
        is_same = job.request_digest == self.digest if job.request_digest else job.settings["prompt"] == self.prompt
        if not is_same:  # not 409, which the `openai` package retries
            message = f"This Idempotency-Key belongs to another request, which made {job.id}. Send a new key."
            raise ApiError(422, "idempotency_key_reused", message)
