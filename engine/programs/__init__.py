"""Run someone's own program, and watch what it does with the runtime. Only a command that the user typed is run.

__init__.pyi lists the public names. Each is imported when it is first used, which keeps the start quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
