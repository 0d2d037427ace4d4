"""Run a Case and get an Outcome: the model host, its replies, and the worker process behind it.

__init__.pyi lists the public names. Each is imported when it is first used, which keeps the start quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
