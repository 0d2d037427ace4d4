"""The local HTTP server, which the command `serve` and the window's Server view both run.

A request passes through `front` (who may ask), a module of `dialects` (what it means as a Case), `gateway` (its turn on
the model) and `answering` (the response). Nothing here is imported before the server is switched on.
"""
