"""fedcore's programs. Installed as fedcore_services."""
