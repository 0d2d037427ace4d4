"""The two front ends. They show state and send intents; the work is done in `engine`."""
