"""The string formats of JSON Schema and pydantic, each as a pattern for its usual spellings."""

_YEAR = r"[1-9]\d{3}"
_LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]+(-[a-zA-Z0-9]+){0,3}"
_HOST = rf"({_LABEL}\.){{1,4}}[a-zA-Z]{{2,12}}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"
# One long repeat only: beside a maxLength, which pydantic's URLs have, each costs seconds.
_URI = r"[a-z][a-z0-9]{0,9}://[a-z0-9.-]{1,48}(:\d{1,5})?([/?][\w.~!$&'()*+,;=:@/?-]*)?"


def _uuid(version: str, variant: str) -> str:
    return rf"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"[\w+-]+(\.[\w+-]+){{0,3}}@{_HOST}",
    "hostname": rf"({_LABEL}\.){{0,4}}{_LABEL}",
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "ipv6": (
        rf"({_GROUP}:){{7}}{_GROUP}"
        rf"|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?"
    ),
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}

FREE = frozenset({"binary", "password", "path", "file-path", "directory-path"})
"""These say what a string is for, and nothing of its text."""
