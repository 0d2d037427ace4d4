"""Chats that outlast the app: their store, their branches, search, export and import."""
