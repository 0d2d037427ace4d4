"""LoRA adapters: read them, keep them, and fit them onto a model's graph."""
