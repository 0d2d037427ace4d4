"""The devices that can run a model, and the evidence of which one does."""
