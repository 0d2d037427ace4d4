"""Trouble that the user can mend, as opposed to our own bugs."""


class UserError(Exception):
    """The message names the cause and the next step, and is shown as it is."""


class UsageError(UserError):
    """An option has a value that can never work. Commands exit with status 2."""


def describe(error: UserError | OSError) -> str:
    """Word an expected error for the user. The system's own ones lack a next step."""
    if isinstance(error, UserError):
        return str(error)
    cause = str(error.strerror or error).rstrip(".") + (f": {error.filename}" if error.filename else "")
    return f"{cause}. Check the path, its permissions and the free disk space, then try again."
