"""Segments a site's images and embeds the segments."""
