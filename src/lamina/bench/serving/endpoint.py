"""A server's address, with the secrets that go to it and nowhere else."""

import re
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from lamina.errors import UsageError

MIN_SECRET_LENGTH = 8  # A shorter value in a URL's query is taken for a setting, such as a version.


@dataclass(frozen=True)
class Endpoint:
    url: str  # without credentials or a query, so it may be shown and stored
    query: str = field(repr=False)
    authorization: str | None = field(repr=False)  # the header's value
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def of(cls, url: str, api_key: str | None) -> "Endpoint":
        """No error quotes either argument."""
        try:
            parts = urlsplit(url.strip())
            is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError("--url is not an http or https address; give one such as http://127.0.0.1:8000")
        secrets = [value for _, value in parse_qsl(parts.query) if len(value) >= MIN_SECRET_LENGTH]
        secrets.append(parts.query)
        credentials, _, host = parts.netloc.rpartition("@")
        authorization = None
        if api_key and credentials:
            raise UsageError("--url has credentials, and --api-key or LAMINA_API_KEY has a key; give one of them")
        if api_key:
            if not re.fullmatch(r"[ -~]+", api_key):
                raise UsageError("the API key has a character that a header cannot hold; check how it was copied")
            authorization = f"Bearer {api_key}"
            secrets.append(api_key)
        elif credentials:
            user, _, password = map(unquote, credentials.partition(":"))
            encoded = b64encode(f"{user}:{password}".encode(errors="replace")).decode()
            authorization = f"Basic {encoded}"
            secrets += [encoded, password or user]
        longest_first = sorted(filter(None, secrets), key=len, reverse=True)
        return cls(f"{parts.scheme}://{host}{_full_path(parts.path)}", parts.query, authorization, tuple(longest_first))

    @property
    def is_chat(self) -> bool:
        return self.url.endswith("/chat/completions")

    @property
    def url_with_query(self) -> str:
        return f"{self.url}?{self.query}" if self.query else self.url

    def redact(self, text: str) -> str:
        """Servers quote the keys that they refuse."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


def _full_path(path: str) -> str:
    path = path.rstrip("/")
    if path.endswith("/completions"):
        return path
    if re.search(r"/v\d+$", path):
        return f"{path}/completions"
    return f"{path}/v1/completions"
