"""The type variables of the public classes. Each has a default, so none need be given."""

import sys
from typing import Any

if sys.version_info >= (3, 13):
    from typing import TypeVar
else:
    from typing_extensions import TypeVar

T = TypeVar("T", default=Any)
"""An element."""
B = TypeVar("B", default=list[T])
"""A batch of elements."""
ReadBatch = TypeVar("ReadBatch", default=list[T], covariant=True)
"""A batch, where it is never written."""
K = TypeVar("K", default=Any)
"""A key."""
V = TypeVar("V", default=Any)
"""The values of a key."""
In = TypeVar("In", default=Any)
Out = TypeVar("Out", default=Any)
