"""The message bus between a hub and its sites. It is the only package that imports NATS."""
