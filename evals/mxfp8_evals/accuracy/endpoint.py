"""Where requests go, and which key may go with them."""

import ipaddress
import os
from typing import NamedTuple

import httpx

_OPENAI = "https://api.openai.com/v1"


class Endpoint(NamedTuple):
    url: httpx.URL  # without /v1
    key: str | None

    @property
    def address(self) -> str:
        """The URL without its user and password, so that it can be saved and shown."""
        return str(self.url.copy_with(userinfo=b"")).rstrip("/")

    @property
    def may_use_proxy(self) -> bool:
        """False if a proxy could read the key in plain HTTP, or if the server is local."""
        if self.url.scheme == "http" and (self.key or self.url.userinfo):
            return False
        try:
            address = ipaddress.ip_address(self.url.host)
        except ValueError:
            return self.url.host != "localhost"
        return not (address.is_loopback or address.is_unspecified)


def _parse(text: str, setting: str) -> httpx.URL:
    base = (text if "://" in text else f"http://{text}").rstrip("/")
    base = base.removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    try:
        url = httpx.URL(base)
        has_place = url.host and 0 <= (url.port or 0) < 2**16
        if url.scheme in ("http", "https") and has_place and not (url.query or url.fragment):
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    # The text is not repeated, as it may hold a password.
    raise ValueError(f"{setting} is no URL of the form http[s]://HOST[:PORT][/PATH]")


def _key_from_environment(url: httpx.URL) -> str | None:
    """OPENAI_API_KEY is meant for the server that OpenAI's own client would send it to."""
    if not (key := os.environ.get("OPENAI_API_KEY")):
        return None
    meant = _parse(os.environ.get("OPENAI_BASE_URL") or _OPENAI, "OPENAI_BASE_URL")
    return key if (url.scheme, url.netloc) == (meant.scheme, meant.netloc) else None


def choose(text: str, api_key: str | None) -> Endpoint:
    url = _parse(text, "--url")
    key = ((_key_from_environment(url) if api_key is None else api_key) or "").strip()
    if not (key.isascii() and key.isprintable()):
        setting = "OPENAI_API_KEY" if api_key is None else "--api-key"
        raise ValueError(f"{setting} holds characters that no HTTP header can")
    return Endpoint(url, key or None)
