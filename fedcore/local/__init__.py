"""Starts nats-server, a coordinator and workers on one machine."""
