"""Releases of the runtime, installed side by side. The app's own environment is never changed."""
