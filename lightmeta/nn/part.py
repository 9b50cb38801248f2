"""The base of everything that a config can swap."""

import copy
from collections.abc import Callable
from typing import Any, Self

from torch import nn

from lightmeta.storage.recipe import Rebuildable


class Part(Rebuildable, nn.Module):
    """A network whose constructor takes only its own options.

    The method that it is given to knows the sizes, and passes them to ``build``, which creates the layers.
    """

    build: Callable[..., None]

    def built(self, *args: Any, **kwargs: Any) -> Self:
        """A copy with layers, so that one part can be given to several methods."""
        part = copy.deepcopy(self)
        part.build(*args, **kwargs)
        return part

    def learning_rates(self) -> dict[str, float | None]:
        """The rates of those attributes that should not learn at the method's rate."""
        return {}
