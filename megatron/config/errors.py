"""The errors that end a command, and how they are worded for the user."""

import contextlib
import errno
from collections.abc import Iterator

MOST_PROBLEMS = 100
_FIXES = {
    errno.ENOENT: "Check the path.",
    errno.EEXIST: "A folder belongs there: choose another path.",
    errno.ENOTDIR: "A part of that path is a file: choose another.",
    errno.EISDIR: "Name a file instead.",
    errno.EACCES: "Change its permissions, or choose another path.",
    errno.EROFS: "Choose a path that can be written.",
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EMFILE: "Have the hard limit on open files (ulimit -Hn) raised.",
    errno.EDQUOT: "Free some space, or choose another disk.",
}


class UserError(ValueError):
    """Bad flags or files. The message names the cause and the fix."""


class Problems(UserError):
    """All that is wrong with a command. Each argument is one problem, with its fix."""

    def __str__(self) -> str:
        problems = list(dict.fromkeys(self.args))
        if len(problems) == 1:
            return str(problems[0])
        count = len(problems) if len(problems) <= MOST_PROBLEMS else f"over {MOST_PROBLEMS}"
        return "\n  - ".join([f"the command has {count} problems:", *problems[:MOST_PROBLEMS]])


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


def first_line(error: Exception) -> str:
    """The start of a library's message, to quote within a sentence."""
    return str(error).partition("\n")[0].rstrip(".") or repr(error)


@contextlib.contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """A context whose error is added to `problems`, so that the search for more goes on."""
    try:
        yield
    except UserError as error:
        problems += error.args
    except OSError as error:
        problems.append(explain(error))
