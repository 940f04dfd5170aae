"""What a site's administrator and its clinicians do there."""
