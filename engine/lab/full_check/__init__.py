"""`doctor --full`: try on this computer what the tests cannot, because it needs real Windows and a real GPU.

It runs only generated models, and nothing that could reset a GPU. docs/verification.md lists its rows.
"""
