"""The programs' Prometheus metrics. No label holds a user's text."""

from prometheus_client import Counter, Gauge, Histogram

SECONDS = (0.1, 1, 10, 60, 300, 1800, 7200)

READY = Gauge("fedcore_ready", "1 while the program's readiness probe passes")
LOG_LINES = Counter("fedcore_log_lines", "Lines logged", ["level"])
BROKER_LOSSES = Counter("fedcore_broker_losses", "Connections to the broker that broke")
RUNS_HELD = Gauge("fedcore_runs_held", "Runs that this coordinator holds")
SITES_PRESENT = Gauge("fedcore_sites_present", "Sites that this coordinator hears")
COMMITS = Counter("fedcore_commits", "Entries that this coordinator added to journals")
TASK_SECONDS = Histogram("fedcore_task_seconds", "Tasks that this worker answered", ["outcome"], buckets=SECONDS)
SHARD_SECONDS = Histogram("fedcore_shard_seconds", "Shards that this replica did", ["outcome"], buckets=SECONDS)
EXPERIMENTS = Gauge("fedcore_experiments", "Experiments that this operator looks after")
SITES_ADMITTED = Gauge("fedcore_sites_admitted", "Sites that this node of the broker lets in")
