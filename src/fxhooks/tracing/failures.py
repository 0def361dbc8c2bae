"""Why some code cannot be recorded as nodes."""

import enum
from types import CodeType
from typing import NamedTuple

from fxhooks.errors import TraceError
from fxhooks.ir.provenance import Attribute, GraphSource
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.options import Options


class Cause(enum.Enum):
    DATA = enum.auto()  # Python decides by what a tensor holds
    NO_EXAMPLES = enum.auto()  # it decides by something that example inputs would tell
    VARIES = enum.auto()  # it decides by something that differs between ordinary calls
    STATE = enum.auto()  # it changes Python state, or reads what changes
    EFFECT = enum.auto()  # it calls something that a graph would not repeat
    SETTING = enum.auto()  # it changes how the code round it behaves
    HANDLER = enum.auto()  # it has code that must run after an error, as in `except` or `finally`
    FAILS_ON_EXAMPLES = enum.auto()
    RAISES = enum.auto()  # the code itself raises while it is traced
    UNSUPPORTED = enum.auto()


class Suspect(NamedTuple):
    """A function that was running, and that might be kept whole in place of its module."""

    code: CodeType
    has_module: bool  # it was given the running module, so it may well call that module's layers


class Untraceable(BaseException):
    """The running module did something that a graph cannot hold.

    This is no ``Exception``, so that an ``except Exception`` in the model does not swallow it.
    """

    def __init__(self, cause: Cause, reason: str, where: str | None = None) -> None:
        self.cause = cause
        self.path: str | None = None  # the module to blame
        self.raised: Exception | None = None  # the model's own exception
        self.suspects: list[Suspect] = []  # innermost first
        self.attribute: Attribute | None = None  # reading this at each call would avoid the failure
        self.opaque: object = None  # making a node of each use of this object would avoid it
        # If the root is to blame, the traced module has no graph and runs the model's own code.
        self.needs_own_forward = cause is Cause.HANDLER
        super().__init__(f"{reason}, at {where or frames.here()}")

    @property
    def may_be_due_to_a_proxy(self) -> bool:
        """Whether code broke, as it would if given a proxy where it needs a number or a string."""
        return self.cause in (Cause.RAISES, Cause.UNSUPPORTED, Cause.FAILS_ON_EXAMPLES)

    @property
    def examples_may_help(self) -> bool:
        is_confused = isinstance(self.raised, TypeError | AttributeError | LookupError)
        return not self.path and (is_confused or self.cause is Cause.NO_EXAMPLES)

    def advice(self, options: Options) -> str:
        """What the user can do about a failure that has reached the root, as a sentence."""
        if self.cause is Cause.FAILS_ON_EXAMPLES and not options.is_inside_a_call:
            return "If the model raises that too, give other inputs; if not, trace it without any."
        if not options.auto_leaf and self.path:
            fix = "let it be a leaf, with leaf_modules= or auto_leaf=True"
        elif self.path:
            fix = "keep it whole, with leaf_modules="
        else:
            fix = "move this code into a child module, or trace nn.Sequential(model)"
        if self.cause in (Cause.RAISES, Cause.FAILS_ON_EXAMPLES) and options.has_examples:
            return f"If the model raises that too, give other inputs; if not, {fix}."
        if self.cause is Cause.STATE and not self.path:
            fix += ", or, if it only fills a cache that is still empty, call the model once first"
        return f"{'' if self.path else 'The root cannot be a leaf. '}{fix[0].upper()}{fix[1:]}."


class NeedsExamples(TraceError):
    """The root may well trace with the arguments of its first call."""

    recipe: GraphSource | None = None  # how to trace that call


class NeedsOneCall(NeedsExamples):
    """The root may read what hooks store. No trace runs them, so a real call must come first."""
