"""The worker process, which holds one model and is the only code that imports the runtime.

It must start beside any release of the runtime, so it needs only the standard library, numpy and that runtime.
"""
