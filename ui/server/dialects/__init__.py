"""The APIs that the server speaks. Each module translates requests into the engine's terms, and replies back."""
