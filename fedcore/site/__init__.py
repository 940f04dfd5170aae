"""All that runs only at a site: the worker, its policy and approvals, and the one way out."""
