"""Open, feed, rewrite and run bare ONNX graphs, on plain ONNX Runtime.

__init__.pyi lists the public names. Each is imported when it is first used, which keeps the start quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
