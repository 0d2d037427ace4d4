"""The Server view, and the server that the window runs."""
