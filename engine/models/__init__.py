"""The model library, and how models get into it."""
