"""What is done as each function of the model starts and ends, and at each call into C."""

import contextlib
import contextvars
import inspect
import os
import random
import sys
from types import BuiltinFunctionType, FrameType, ModuleType

import torch
from torch import compiler

from fxhooks import torch_private
from fxhooks.runtime import structures
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import (
    ENVIRONMENT,
    NOT_COMPILED,
    AmbientFact,
    GlobalFact,
    ResultOf,
)
from fxhooks.tracing.catching import purity
from fxhooks.tracing.catching.context_variables import ContextVariables
from fxhooks.tracing.catching.functions import is_autograd_apply
from fxhooks.tracing.catching.purity import Call
from fxhooks.tracing.catching.regions import Regions
from fxhooks.tracing.catching.surroundings import Globals, Surroundings
from fxhooks.tracing.catching.variables import Reach
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.watcher import CannotTry
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.values.identity import Identity

_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_ASKS_FOR_A_COMPILER = [
    each.__code__
    for each in (compiler.is_compiling, compiler.is_dynamo_compiling, compiler.is_exporting)
]
_ALL_OFFSETS = [range(sys.maxsize)]
# They do nothing themselves, so the code that they run is traced like any other.
_TRANSPARENT = (contextlib.nullcontext, contextlib.ExitStack, contextlib.closing)


class Monitor:
    def __init__(
        self,
        identity: Identity,
        surroundings: Surroundings,
        regions: Regions,
        context_variables: ContextVariables,
        allows_effects: bool,
    ) -> None:
        self.session = surroundings.session
        self.variables = surroundings.variables
        self.watcher = surroundings.watcher
        self.ledger = self.variables.ledger
        self.identity = identity
        self.surroundings = surroundings
        self.regions = regions
        self.context_variables = context_variables
        self._allows_effects = allows_effects
        self._met: dict[int, tuple[object, Globals]] = {}

    def forget_unwound_frames(self) -> None:
        self.surroundings.forget_unwound_frames()

    def on_error(self, error: Exception) -> None:
        reason = f"the tracer could not follow it ({type(error).__name__}: {error})"
        self.session.flag(Cause.UNSUPPORTED, reason)

    def on_call(self, frame: FrameType, origin: Origin, phase: Phase) -> None:
        code, functions = frame.f_code, self.session.functions
        if id(code) not in self._met:
            functions.meet(frame)
            self.watcher.note_code(code)
            self._met[id(code)] = code, Globals(Reach())
            if origin >= Origin.TORCH:
                self._met[id(code)] = code, self.surroundings.of_function(frame, origin)
        found = self._met[id(code)][1]
        if origin > Origin.TORCH:
            self.surroundings.on_start(frame, found, phase)
            self.variables.use(found.reach, phase)
            if code.co_freevars and not functions.is_local(code):
                self.variables.use(self.surroundings.of_closure(frame, origin), phase)
        if code in _ASKS_FOR_A_COMPILER and frame.f_back and frames.is_the_models(frame.f_back):
            self.ledger.assume_ambient(NOT_COMPILED)
        if phase is not Phase.TRACING:
            return
        if code in torch_private.ASKS_FOR_FX and frames.is_the_models(frame.f_back or frame):
            self.ledger.has_guessed |= torch_private.is_fx_tracing()
        if code is _READ_ENVIRONMENT:
            key = frame.f_locals["key"]
            self.ledger.assume_ambient(AmbientFact(ENVIRONMENT, (key,), os.environ.get(key)))
        elif code.co_name in ("__enter__", "__exit__") and code.co_argcount and frame.f_back:
            self._on_context(frame, frame.f_back, origin)
        if origin > Origin.TORCH and (spans := bytecode.scan(code).recovering):
            self.session.call.recovering[frame] = spans
            for name, value in found.reach.not_understood:
                if isinstance(value, list | dict | set):  # code in C rejects what stands in for it
                    self.session.flag(Cause.UNSUPPORTED, f"it catches errors, and changes {name}")
        if origin >= Origin.TORCH:
            self.identity.check_locals(frame)
        if (
            origin > Origin.TORCH
            and self.session.can_keep_whole
            and bytecode.scan(code).compares_items
        ):
            self.session.flag(Cause.UNSUPPORTED, "it tests the identity of an item of a container")

    def on_return(self, frame: FrameType, result: object, phase: Phase) -> None:
        self.surroundings.on_end(frame)
        if phase is not Phase.TRACING:
            return
        # A generator under contextmanager waits inside its `try` while the block runs.
        if not frame.f_code.co_flags & inspect.CO_GENERATOR or not _is_at_a_yield(frame):
            self.session.call.recovering.pop(frame, None)
        if frames.origin_of(frame.f_code.co_filename) >= Origin.TORCH:
            self.identity.check_locals(frame)
            self.identity.check_returned(result, frame.f_back)

    def _on_context(self, frame: FrameType, caller: FrameType, origin: Origin) -> None:
        context = frame.f_locals[frame.f_code.co_varnames[0]]
        if isinstance(context, _TRANSPARENT) or self.regions.understands(context):
            return
        generator = getattr(context, "gen", None)
        if inspect.isgenerator(generator):
            origin = frames.origin_of(generator.gi_code.co_filename)
        leave = getattr(type(context).__exit__, "__code__", None)
        may_swallow = generator is None and leave and bytecode.scan(leave).may_return_true
        if may_swallow and (origin > Origin.TORCH or isinstance(context, contextlib.suppress)):
            if frame.f_code.co_name == "__enter__":
                self.session.call.recovering[caller] = _ALL_OFFSETS
            elif not bytecode.scan(caller.f_code).recovering:
                self.session.call.recovering.pop(caller, None)
            return
        if (
            frames.enters_for_the_model(caller)
            and origin in (Origin.PYTHON, Origin.TORCH)
            and frame.f_code.co_name == "__enter__"
        ):
            name = getattr(generator, "__name__", type(context).__name__)
            failure = self.session.flag(Cause.EFFECT, f"it enters the context manager {name}")
            failure.opaque = type(context)
            raise failure

    def on_builtin(self, frame: FrameType, builtin: BuiltinFunctionType, phase: Phase) -> None:
        owner = builtin.__self__
        self.identity.is_in_isinstance = builtin.__name__ in ("isinstance", "_abc_instancecheck")
        self.watcher.note_builtin(builtin)
        if isinstance(owner, random.Random | torch.Generator):
            self.watcher.watch(owner, "a random generator")
        kind = purity.classify(builtin)
        if phase is Phase.EVALUATING:
            if not self._allows_effects and self._is_irreversible(builtin, kind, frame):
                raise CannotTry
        elif isinstance(owner, contextvars.ContextVar):
            self._on_context_variable(owner, builtin.__name__)
        elif builtin is globals and not self.session.can_keep_whole:
            self._assume_globals_named_in(frame)
        elif kind is Call.GETTER:
            self._assume_setting(builtin)
        elif kind is Call.SETTER:
            reason = f"it changes PyTorch's settings with {builtin.__name__}"
            self.session.fail(Cause.SETTING, reason)
        elif kind is not Call.PURE or is_autograd_apply(builtin):
            reason = f"it calls {builtin.__name__}(), which may not do the same at each call"
            failure = self.session.flag(Cause.EFFECT, reason)
            failure.opaque = builtin if isinstance(owner, ModuleType | None) else owner
            raise failure

    def _is_irreversible(self, builtin: BuiltinFunctionType, kind: Call, frame: FrameType) -> bool:
        owner = builtin.__self__
        if kind is Call.UNKNOWN:  # a method of something that was there before, and is not watched
            is_object = id(owner) in self.watcher.sources and not isinstance(
                owner, type | ModuleType
            )
            return is_object and id(owner) not in self.watcher.entries
        is_reading = builtin.__name__ == "open" and not frames.is_the_models(frame)
        return (
            kind is Call.IRREVERSIBLE and not is_reading and id(owner) not in self.watcher.entries
        )

    def _on_context_variable(self, variable: contextvars.ContextVar[object], method: str) -> None:
        if method == "reset":
            self.context_variables.before_reset(variable)
        elif method == "get" and self.context_variables.is_from_outside(variable):
            namespace = ResultOf(structures.current_value, (variable,), {}, variable.name)
            reach = Reach()
            self.variables.add(reach, namespace, variable.name, Origin.USER, None)
            self.variables.use(reach, Phase.TRACING)

    def _assume_globals_named_in(self, frame: FrameType) -> None:
        """For ``globals()["name"]`` in the root. A module's attribute may hold the name too."""
        code, reach = frame.f_code, Reach()
        named = [*code.co_consts, *vars(self.session.call.module).values()]
        for name in {each for each in named if isinstance(each, str)} & frame.f_globals.keys():
            self.variables.add(reach, frame.f_globals, name, Origin.USER, code)
        self.variables.use(reach, Phase.TRACING)

    def _assume_setting(self, getter: BuiltinFunctionType) -> None:
        try:
            answer = getter()
        except Exception:  # it needs arguments, which the profile function is not told
            return
        if isinstance(answer, structures.ATOMS):
            if self.regions.switches and any(w in getter.__name__ for w in ("grad", "autocast")):
                self.session.fail(Cause.VARIES, f"it asks {getter.__name__}() inside a region")
            namespace = ResultOf(getter, (), {}, f"{getter.__name__}()")
            fact = GlobalFact(namespace, getter.__name__, patterns.Equal(answer), True)
            self.ledger.assume_variable(fact)


def _is_at_a_yield(frame: FrameType) -> bool:
    return bytecode.scan(frame.f_code).step_at(frame.f_lasti).name in ("YIELD_VALUE", "NOP")
