"""The one exception for mistakes that a user can put right."""


class UserError(ValueError):
    """Bad flags or files. The message names the cause and the fix."""


def describe(error: UserError | OSError) -> str:
    """The error as one line for a person, without Python's `[Errno 2]` dressing."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
