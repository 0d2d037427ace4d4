"""The errors that a user can put right, as opposed to our own bugs."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the next step, and is shown as it is."""


class UsageError(UserError):
    """An option has a value that can never work. Commands exit with status 2."""


class NoSpaceError(UserError):
    """A disk has too little room for what was about to be written."""


class TooNewError(UserError):
    """A newer release wrote a file, so this release must neither read it nor replace it."""

    def __init__(self, name: object, found: int, known: int) -> None:
        super().__init__(
            f"A newer DML Chat saved {name} (format {found}; this version reads up to {known}). "
            "Update DML Chat to open it. The file is unchanged."
        )


def describe(error: UserError | OSError) -> str:
    """Return the message to show for an expected error. The system's own messages lack a next step, so one is added."""
    if isinstance(error, UserError):
        return str(error)
    cause = str(error.strerror or error).rstrip(".") + (f": {error.filename}" if error.filename else "")
    return f"{cause}. Check the path, its permissions and the free disk space, then try again."
