"""Read the chats of other apps. Each module knows one app's format, and `messages` makes turns of what it finds."""
