"""The Experiment's `drift` section, which makes it a schedule of tests on the sites' new data."""

from pydantic import field_validator

from fedcore.spec.sections import Count, Duration, Section, seconds_in


class DriftSpec(Section):
    every: Duration = "7d"
    """The time from one [check for drift](../how-to/watch-for-drift.md#on-a-schedule) to the next."""
    checks: Count | None = None
    """The number of checks after which the run ends. By default it goes on until it is cancelled."""

    @property
    def every_seconds(self) -> float:
        return seconds_in(self.every)

    @field_validator("every")
    @classmethod
    def _is_a_pause(cls, every: str) -> str:
        if seconds_in(every) < 1:
            raise ValueError("must be a second or more.")
        return every
