"""The errors that end a command, and how they are worded for the user."""

import errno

_FIXES = {
    errno.ENOENT: "Check the path.",
    errno.EEXIST: "A folder belongs there: choose another path.",
    errno.ENOTDIR: "A part of that path is a file: choose another.",
    errno.EISDIR: "Name a file instead.",
    errno.EACCES: "Change its permissions, or choose another path.",
    errno.EROFS: "Choose a path that can be written.",
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some space, or choose another disk.",
}


class UserError(ValueError):
    """Bad flags or files. The message names the cause and the fix."""


class RankCrashed(RuntimeError):
    """A rank of --nproc raised something unforeseen. The message has its traceback."""


def describe(error: UserError | OSError) -> str:
    """The error as one line for a person, without Python's `[Errno 2]` dressing."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def explain(error: UserError | OSError) -> str:
    """The error as one line, with the usual fix added to an OSError."""
    fix = _FIXES.get(error.errno or 0) if isinstance(error, OSError) else None
    return f"{describe(error)}. {fix}" if fix else describe(error)
