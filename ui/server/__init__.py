"""The local HTTP server, which the command `serve` and the window's Server view both run.

A request passes through `front` (who may ask), a module of `dialects` (what it means as a Case), `gateway` (its turn on
the model) and `answering` (the response). `listening` runs it all, and is imported only when the server is switched on,
because starlette and uvicorn are slow to import.
"""
