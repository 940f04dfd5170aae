"""Finds what other packages offer under fedcore's entry points."""

from importlib.metadata import EntryPoint, entry_points

from fedcore.core.errors import InputError, suggestion


def entry_point(group: str, name: str, where: str = "at the hub and at every site") -> EntryPoint:
    if name not in (installed := entry_points(group=group)).names:
        advice = f" {suggestion(name, installed.names)}" if installed.names else ""
        raise InputError(
            f'No installed package offers "{name}" under the entry point "{group}". '
            f"Install it beside fedcore {where}.{advice}"
        )
    return installed[name]
