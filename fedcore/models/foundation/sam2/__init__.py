"""SAM 2.1's automatic masks: our generator, and Meta's."""
