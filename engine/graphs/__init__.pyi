from .departure import parse_tolerance as parse_tolerance
from .feeds import parse_shapes as parse_shapes
from .feeds import parse_sizes as parse_sizes
