"""Taking passwords, tokens and signatures out of URLs, before they are stored or shown."""

import re
from urllib.parse import unquote

REDACTED = "REDACTED"

_URL = re.compile(r"""[a-z][a-z0-9+.-]*://[^\s"<>]*[^\s"<>'.,:;)\]}]""", re.IGNORECASE)
# The second form is a password with a `/`, `?` or `#` that its owner forgot to escape.
_USER = re.compile(r"://(?:[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@)")
_SECRET_NAME = re.compile(
    r"token|secret|pass|pw|key|sig|auth|cred|session|access|jwt|hmac|policy|ticket|code|pin|user"
    r"|^x-(amz|goog|ms|oss)-"
)
# These choose a file, and may have long values. A long value under any other name may be a key.
_PLAIN_NAME = re.compile(
    r"(file_?)?(id|name|path)|file|format|split|config|subset|dataset|version(_?id)?|rev(ision)?"
    r"|ref|branch|tag|commit|sheet|gid|lang(uage)?"
)
_LONGEST_PLAIN_VALUE = 11


def redact_url(url: str) -> str:
    """Return the URL with REDACTED for its user and password, and for the secrets in its query."""
    address, _, query = _USER.sub(f"://{REDACTED}@", url, count=1).partition("#")[0].partition("?")
    query = re.sub(r"[^&;]+", lambda parameter: _redact_parameter(parameter[0]), query)
    return f"{address}?{query}" if query else address


def redact(text: str) -> str:
    """Return the text with the credentials taken out of every URL in it."""
    return _URL.sub(lambda url: redact_url(url[0]) if has_credentials(url[0]) else url[0], text)


def has_credentials(url: str) -> bool:
    """Also true of a URL that once had some, and has been redacted."""
    return REDACTED in redact_url(url)


def _redact_parameter(parameter: str) -> str:
    name, equals, value = parameter.partition("=")
    plain_name = unquote(name).casefold()
    if len(name) > 2 * _LONGEST_PLAIN_VALUE or (not equals and len(name) > _LONGEST_PLAIN_VALUE):
        return REDACTED  # a bare token
    if _PLAIN_NAME.fullmatch(plain_name) and "://" not in unquote(value):
        return parameter
    if _SECRET_NAME.search(plain_name) or len(value) > _LONGEST_PLAIN_VALUE:
        return f"{name}={REDACTED}" if equals else REDACTED
    return parameter
