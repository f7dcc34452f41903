"""The errors with which the compiler chooses between kinds of program."""


class ExactProgramNeeded(Exception):
    """No generic program serves the call. The argument says why."""
