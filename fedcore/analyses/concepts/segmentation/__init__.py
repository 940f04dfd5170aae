"""From a site's images to segments and their embeddings."""
