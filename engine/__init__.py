"""Everything below the window and the commands. Nothing here imports Qt."""

__version__ = "0.1.0"
