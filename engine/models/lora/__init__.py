"""Read LoRA adapters, store them, and fit them onto a model's graph."""
