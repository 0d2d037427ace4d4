"""From messages to the tokens and options that the worker takes, and from its tokens back to text."""
