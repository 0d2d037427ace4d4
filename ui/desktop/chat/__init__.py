"""The Chat view. `view` lays out its widgets, and `state` holds what they share."""
