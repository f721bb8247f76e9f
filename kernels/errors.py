"""A mistake of the user's, and a limit of an engine."""


class InputError(ValueError):
    """Something that the user gave is wrong. Commands show the message, which names the cause, and exit 2."""

    where = ""  # "file:line" of the code at fault, if that is known

    def __init__(self, *cause: object, where: str = "") -> None:
        super().__init__(*cause)
        self.where = where

    @property
    def cause(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" if self.where else self.cause


class Unsupported(Exception):
    """An engine cannot run this step, or cannot be sure to get it right. `where` is "file:line", or empty."""

    def __init__(self, reason: str, where: str = "") -> None:
        super().__init__(reason, where)
        self.reason = reason
        self.where = where

    def __str__(self) -> str:
        return f"{self.reason} ({self.where})" if self.where else self.reason


def check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
