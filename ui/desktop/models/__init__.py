"""The Models view."""
