"""A place in a report: its value, its path, and typed ways to read it that note what is wrong."""

import json
import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

ERROR_CODES = ("type", "arithmetic", "verdict", "selection")
RELATIVE_TOLERANCE = 1e-6
_MISSING = object()


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    path: str
    message: str


class PrintedFloat(float):
    """A number that remembers how its file wrote it: 0.500 claims more than 0.5."""

    text: str

    def __new__(cls, text: str) -> "PrintedFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


@dataclass(frozen=True)
class Field:
    value: Any
    path: str
    findings: list[Finding]

    @property
    def present(self) -> bool:
        return self.value is not _MISSING

    def get(self, *spellings: str) -> "Field":
        """The child under the first spelling that exists. A dot goes down a level."""
        candidates = [self._descend(spelling.split(".")) for spelling in spellings]
        return next((field for field in candidates if field.present), candidates[0])

    def members(self) -> dict[str, "Field"]:
        return {key: self._descend([key]) for key in self.value} if isinstance(self.value, dict) else {}

    def items(self) -> list["Field"]:
        if not self.is_a(list, "a list"):
            return []
        return [Field(item, f"{self.path}[{i}]", self.findings) for i, item in enumerate(self.value)]

    def note(self, code: str, message: str) -> None:
        severity = "error" if code in ERROR_CODES else "warning"
        self.findings.append(Finding(code, severity, self.path, message))

    def required(self) -> "Field":
        if not self.present:
            self.note("type", "is missing, and the verdict needs it")
        return self

    def is_a(self, kind: type, name: str) -> bool:
        """False for a missing field, which is no finding by itself."""
        if self.present and not isinstance(self.value, kind):
            self.note("type", f"is {shown(self.value)}, but should be {name}")
        return isinstance(self.value, kind)

    def number(self) -> float | None:
        """None for null and for what is no finite number. A number in quotes is noted, and still read."""
        if not self.present or self.value is None:
            return None
        try:
            number = math.nan if isinstance(self.value, bool) else float(self.value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            self.note(
                "type", f"is {shown(self.value)}, but should be a finite number, or null if it diverged"
            )
            return None
        if isinstance(self.value, str):
            self.note("type", f"is the string {shown(self.value)}, but should be the number {number!r}")
        return number

    def last_place(self) -> float:
        """The worth of a number's last printed digit."""
        try:
            exponent = Decimal(getattr(self.value, "text", str(self.value))).as_tuple().exponent
            return 10.0 ** int(exponent)
        except (ArithmeticError, ValueError):
            return 0.0

    def _descend(self, keys: list[str]) -> "Field":
        value = self.value
        for key in keys:
            value = value.get(key, _MISSING) if isinstance(value, dict) else _MISSING
        return Field(value, ".".join(filter(None, [self.path, *keys])), self.findings)


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return text if len(text) <= 60 else f"{text[:57]}..."
