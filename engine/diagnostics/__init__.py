"""Explain an Outcome, and pack it with the machine's facts."""
