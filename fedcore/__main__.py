"""The `fedcore` command's entry point. It imports the rest itself, so that an early Ctrl-C gets no traceback."""

import os
import signal
import sys


def main() -> None:
    before = signal.signal(signal.SIGINT, _stop_at_once)
    from fedcore.cli.main import main as run_command

    try:
        signal.signal(signal.SIGINT, before)
        run_command()
    except BaseException as error:
        if not _comes_from_ctrl_c(error) or isinstance(error, SystemExit):
            raise
        print("Stopped.", file=sys.stderr)
        sys.exit(130)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # for the interpreter's own exit


def _stop_at_once(*_: object) -> None:
    """Handles Ctrl-C during imports, when nothing has been written yet."""
    os.write(2, b"Stopped.\n")
    os._exit(130)


def _comes_from_ctrl_c(error: BaseException | None) -> bool:
    """Whether Ctrl-C caused the error. A library that is interrupted on import may raise another error."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


if __name__ == "__main__":
    main()
