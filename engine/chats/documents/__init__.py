"""Search the user's documents: collections, which are folders that stay indexed, and attachments that are too long."""
