"""The errors that users read. Each message names the cause and the fix, and is printed without a traceback."""


class FedcoreError(Exception):
    """The run cannot go on."""

    exit_status = 1


class InputError(FedcoreError):
    """Something the user gave us is wrong: a file, a field, a flag or a model's name."""

    exit_status = 2
