"""The analyses of a run. Each has a workflow at the hub, tasks at the sites, and a section of the report."""
