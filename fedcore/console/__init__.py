"""The web pages of a hub or of local runs, and those of a site. They are rendered here, and need no build step."""
