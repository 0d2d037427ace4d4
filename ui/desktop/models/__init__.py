"""The Models view, in which the user downloads, adds and removes models and LoRA adapters."""
