"""Turn messages into the tokens and options that the worker takes, and turn the tokens of its reply back into text.

__init__.pyi lists the public names. Each is imported when it is first used, which keeps the start quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
