"""Label errors: the examples that a site should read again, and the sites that give one class another's label."""
