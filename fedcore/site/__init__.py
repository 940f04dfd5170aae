"""The code that runs only at a site: the worker, and the policy, approvals and audit log that govern what it sends."""
