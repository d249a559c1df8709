"""Take out of a report what would give away a secret, or who and where its author is."""

import os
import re
import socket
from pathlib import Path
from typing import Any

HIDDEN = "(hidden)"
_A_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(_|$)", re.I)
_SHORTEST_SECRET = 8  # shorter values are switches and counts
_PATTERNS = (
    r"(?<=://)[^/\s'\"]+",  # a URL's host, with any name and password
    r"(?<=\?)[\w.-]+=[^\s'\"]+",  # and its query, which may be signed
    r"\bhf_[A-Za-z0-9]{20,}",
    r"(?<=Bearer )\S+",
    r"(?<=[ =\[])(?:10|172|192)(?:\.\d{1,3}){3}\b",  # an address in a private network, and no version
)


def hide(value: Any) -> Any:
    """In every text within these lists and dictionaries."""
    secrets = [text for name, text in os.environ.items() if _A_SECRET.search(name)]
    words = [
        re.escape(text) for text in sorted(secrets, key=len, reverse=True) if len(text) >= _SHORTEST_SECRET
    ]
    words.append(rf"(?<![\w./-]){re.escape(socket.gethostname())}(?![\w/-])")
    pattern, home = re.compile("|".join([*words, *_PATTERNS])), f"{Path.home()}/"

    def within(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: within(inner) for key, inner in each.items()}
        if isinstance(each, list):
            return [within(inner) for inner in each]
        return pattern.sub(HIDDEN, each).replace(home, "~/") if isinstance(each, str) else each

    return within(value)
