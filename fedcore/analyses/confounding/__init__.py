"""The check for site confounding: whether the site that an example comes from gives away its label."""
