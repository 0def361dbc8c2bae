"""The names by which saved files refer to the code that loads them. None may ever be removed."""

from fxhooks.runtime.code.generator import load_plain
from fxhooks.runtime.encoding import ByName, InnerFunction, Memoised, NodeReference, new_module

__all__ = ["ByName", "InnerFunction", "Memoised", "NodeReference", "load_plain", "new_module"]
