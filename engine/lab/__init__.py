"""The crash lab, whose tools run Cases again and again with chat's safety checks off, and the benchmark.

__init__.pyi lists the public names. Each is imported when it is first used, which keeps the start quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
