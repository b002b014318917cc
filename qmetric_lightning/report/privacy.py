"""Keeps credentials and the user's home folder out of reports, which people share."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HIDDEN = "<hidden>"

_SECRET_WORDS = (
    "tokens?|secrets?|pass(words?|wd|phrase)?|pwd|credentials?|creds|auth(orization)?|bearer|crn|"
    "cookies?|signature|(api|access|private|account|license)[_ -]?key(_id)?"
)
# The last word decides: ibm_token is a credential, and token_mixer or tokenizer is not.
_SECRET_NAME = re.compile(rf"(.*[^a-z])?({_SECRET_WORDS})([^a-z](id|str|value|\d+))?")
_PASSWORD_NAME = re.compile(r".*(password|passwd|passphrase)")
_CHECKSUM_NAME = re.compile(r"hash|sha|md5|commit|checksum|revision|uuid")
_SECRETS_IN_TEXT = (
    re.compile(
        rf"(?i)((?<![a-z])(?:{_SECRET_WORDS})[\"']?(?:=|:)\s*[\"']?)(?:bearer )?[^\s&;,\"']+"
    ),
    re.compile(rf"(?i)(--[\w.-]*?(?:{_SECRET_WORDS})\s+|bearer\s+)\S+"),
    re.compile(r"(://)[^/\s@]+(?=@)"),
)
# Services' keys have a long run of letters and digits, which no name or path segment has.
_RANDOM_TEXT = re.compile(r"[\w-]*(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{24}[\w=-]*")


def shareable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Plain settings without their credentials, and with ``~`` for the home folder.

    >>> shareable({"ibm_token": "abc", "max_tokens": 8, "store": "s3://me:abc@bucket/data"})
    {'max_tokens': 8, 'store': 's3://<hidden>@bucket/data'}
    """
    return {
        name: _shareable_value(value)
        for name, value in values.items()
        if not _is_credential(name, value)
    }


def shareable_text(text: str) -> str:
    """A path, an address or a message, likewise."""
    home = Path.home()
    for spelling in {str(home), home.as_posix()} if home.name else ():
        text = re.sub(rf"(?<![\w.-]){re.escape(spelling)}(?![\w-])", "~", text)
    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def _is_credential(name: str, value: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if value is None or isinstance(value, bool | int | float):
        return bool(_PASSWORD_NAME.fullmatch(words))
    if _SECRET_NAME.fullmatch(words) or words.endswith(("token", "secret", "password")):
        return True
    is_random = isinstance(value, str) and _RANDOM_TEXT.fullmatch(value) is not None
    return is_random and not _CHECKSUM_NAME.search(words)


def _shareable_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return shareable(value)
    if isinstance(value, list):
        # In a list of arguments, a credential follows its option.
        names = [item if str(item).startswith("-") else "" for item in ["", *map(str, value)]]
        pairs = zip(names, value, strict=False)
        return [HIDDEN if _is_credential(*pair) else _shareable_value(pair[1]) for pair in pairs]
    return shareable_text(value) if isinstance(value, str) else value
