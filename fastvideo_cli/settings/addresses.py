"""Tell an address from a path, and keep the credentials in one out of files and messages."""

import re

ADDRESS = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/")  # with one slash, since `pathlib` drops the second
URL_PARTS = re.compile(r"(?P<scheme>[^/]+://)(?:[^/?#]*@)?(?P<place>[^?#]*)(?:\?(?P<query>[^#]*))?")
# Services name their signatures as they like, so anything that is long enough to be one counts too.
CREDENTIAL = re.compile(r"sig|token|key|auth|cred|secret|pass|policy|expir|hmac|jwt|[^&=]{16}", re.IGNORECASE)


def is_address(text: str) -> bool:
    """Return whether `text` begins with a scheme, as `s3://bucket/x.mp4` does."""
    return ADDRESS.match(text) is not None


def without_credentials(source: str) -> str:
    """Return an address without its user, its fragment and a query that may hold a signature. A path is unchanged."""
    parts = URL_PARTS.match(source)
    if parts is None:
        return source
    bare, query = parts["scheme"] + parts["place"], parts["query"]
    return f"{bare}?{query}" if query and not CREDENTIAL.search(query) else bare
