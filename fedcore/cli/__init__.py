"""The `fedcore` command: it parses arguments, calls the library, and prints."""
