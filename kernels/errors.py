"""The one error that commands show as a message, with exit status 2, rather than as a traceback."""


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the cause."""


def check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
