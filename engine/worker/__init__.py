"""The worker process: the only code that imports the runtime. It holds one model."""
