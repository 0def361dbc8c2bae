"""What is done as each function of the model starts and ends, and at each call into C."""

import contextlib
import contextvars
import inspect
import os
import random
import sys
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

import torch
from torch import compiler

from fxhooks.assumptions.facts import ENVIRONMENT, NOT_COMPILED, AmbientFact, GlobalFact, ResultOf
from fxhooks.compat import fx_internals
from fxhooks.objects import patterns, structures
from fxhooks.tracing.catching.builtins import Builtins
from fxhooks.tracing.catching.context_variables import ContextVariables
from fxhooks.tracing.catching.functions import Functions, OperationMode, is_autograd_apply
from fxhooks.tracing.catching.regions import Regions
from fxhooks.tracing.catching.surroundings import Globals, Surroundings
from fxhooks.tracing.catching.variables import Reach, Variables
from fxhooks.tracing.cpython import bytecode, frames, purity
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.cpython.purity import CallIntoC
from fxhooks.tracing.examples.watcher import CannotTry, Entry
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.rules import Treatment
from fxhooks.tracing.values import handlers

_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_ASKS_FOR_A_COMPILER = [
    each.__code__
    for each in (compiler.is_compiling, compiler.is_dynamo_compiling, compiler.is_exporting)
]
_ALL_OFFSETS = [range(sys.maxsize)]
# They do nothing themselves, so the code that they run is traced like any other.
_TRANSPARENT = (contextlib.nullcontext, contextlib.ExitStack, contextlib.closing)


class Monitor:
    """The listener of the profile function, which reports what no proxy can notice.

    When a function starts, its globals and its closure are patched, watched and assumed
    (``surroundings.py``). When C code is called, ``purity.py`` says whether the call may simply
    run. If it may not, the running function is blamed while tracing, and is later kept whole;
    while a leaf runs on example values, ``CannotTry`` ends that run before the call is made.
    """

    def __init__(self, recorder: Any, *parts: Any) -> None:
        identity = recorder
        if not parts:
            session, identity = recorder.session, recorder.identity
            substitutes, patcher = recorder.operands.substitutes, session.patcher
            shared = session.watcher, session.ledger, session.plan
            regions = Regions(recorder.builder, recorder.operands, recorder.containers, patcher)
            autowrap = session.options.autowrap
            self.functions = Functions(recorder, regions, substitutes, patcher, *shared, autowrap)
            outside = Variables(session, substitutes, *shared)
            builtins = Builtins(recorder, outside, session.options.admits_to_tracing).by_name()
            found = Surroundings(self.functions, outside, builtins, patcher)
            parts = found, regions, ContextVariables(recorder.containers)
            recorder.evaluator.context_variables = parts[2].examples
            session.listener, self.recorder = self, recorder
        surroundings, regions, context_variables = parts
        self.session = surroundings.session
        self.variables = surroundings.variables
        self.watcher = surroundings.watcher
        self.ledger = self.variables.ledger
        self.identity = identity
        self.surroundings = surroundings
        self.regions = regions
        self.context_variables = context_variables
        self._met: dict[int, tuple[object, Globals]] = {}

    def install(self, stack: contextlib.ExitStack, record_checkpoint: Any) -> None:
        stack.callback(self.regions.close_all)
        self.functions.handlers[Treatment.CHECKPOINT] = record_checkpoint
        self.recorder.evaluator.install(self.session.patcher)
        self.functions.install()
        stack.enter_context(OperationMode(self.recorder))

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
        self.variables.use(found.reach, phase)
        if origin > Origin.TORCH:
            self.surroundings.on_start(frame, found, phase)
            if code.co_freevars and not functions.is_local(code):
                self.variables.use(self.surroundings.of_closure(frame, origin), phase)
        if code in _ASKS_FOR_A_COMPILER and frame.f_back and frames.is_the_models(frame.f_back):
            self.ledger.assume_ambient(NOT_COMPILED)
        is_a_writer = origin >= Origin.TORCH and purity.writes_unreported(code)
        if phase is not Phase.TRACING:
            if is_a_writer or (origin > Origin.TORCH and self.watcher.names_a_foreign_part(code)):
                raise CannotTry
            return
        if is_a_writer:
            failure = self.session.flag(Cause.EFFECT, "it may write to a file from C")
            failure.needs_own_forward = True
            raise failure
        if code in fx_internals.ASKS_FOR_FX and frames.is_the_models(frame.f_back or frame):
            self.ledger.has_guessed |= fx_internals.is_fx_tracing()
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
            if unknown := bytecode.scan(code).unknown:
                reason = f"it has the instruction {unknown[0]}, which this release does not know"
                self.session.flag(Cause.UNSUPPORTED, reason).needs_own_forward = True
        if origin > Origin.TORCH:
            self.variables.refuse_hidden_state(code)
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
        if frames.origin_of(frame.f_code.co_filename) is Origin.TORCH and frame.f_back:
            # As `set_fastpath_enabled` does. The model may set it back before anything else looks.
            assigned = self._met[id(frame.f_code)][1].reach.entries
            if assigned and frames.is_the_models(frame.f_back) and any(map(Entry.settle, assigned)):
                handlers.refuse_setting(self.session, frame.f_code.co_name)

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
        kind, name = purity.classify(builtin), builtin.__name__
        if builtin is globals and (phase is Phase.EVALUATING or not self.session.can_keep_whole):
            self._use_globals_named_in(frame, phase)
        elif phase is Phase.EVALUATING:
            if self._cannot_be_tried(builtin, kind, frame):
                raise CannotTry
        elif isinstance(owner, contextvars.ContextVar):
            self._on_context_variable(owner, name)
        elif isinstance(owner, purity.LOCKS) and frame.f_globals.get("__name__") == "logging":
            pass  # it guards the table of loggers, and none of the model's code
        elif isinstance(owner, torch.device):
            pass  # as a context it is a function mode, which hands each operation the device
        elif name == "__exit__" or (name == "release" and isinstance(owner, purity.LOCKS)):
            # Only the end of such a block is reported. That must still run, to free the lock.
            failure = self.session.flag(Cause.HANDLER, f"it enters a {type(owner).__name__}")
            failure.opaque = owner if id(owner) in self.watcher.sources else None
        elif kind is CallIntoC.SETTER:
            raise handlers.refuse_setting(self.session, name)
        elif kind is CallIntoC.GETTER and self._assume_setting(builtin):
            pass
        elif kind is not CallIntoC.PURE or is_autograd_apply(builtin):
            reason = f"it calls {name}(), which may not do the same at each call"
            failure = self.session.flag(Cause.EFFECT, reason)
            # In the root, the next pass makes a node of the call, or of each use of the object.
            is_method = not isinstance(owner, ModuleType | None)
            failure.opaque, failure.needs_own_forward = owner if is_method else builtin, True
            raise failure

    def _cannot_be_tried(
        self, builtin: BuiltinFunctionType, kind: CallIntoC, frame: FrameType
    ) -> bool:
        owner = builtin.__self__
        if isinstance(owner, purity.LOCKS):  # a run that is cut short would leave it locked
            return builtin.__name__ in ("acquire", "release") and frames.is_the_models(frame)
        if (
            kind is CallIntoC.UNKNOWN
        ):  # a method of something that was there before, and is not watched
            is_old = id(owner) in self.watcher.sources and not isinstance(owner, type | ModuleType)
            return is_old and id(owner) not in self.watcher.entries
        return kind is CallIntoC.IRREVERSIBLE and purity.is_irreversible(builtin, frame)

    def _on_context_variable(self, variable: contextvars.ContextVar[object], method: str) -> None:
        if method == "reset":
            self.context_variables.before_reset(variable)
        elif method == "get" and self.context_variables.is_from_outside(variable):
            namespace = ResultOf(structures.current_value, (variable,), {}, variable.name)
            reach = Reach()
            self.variables.add(reach, namespace, variable.name, Origin.USER, None)
            self.variables.use(reach, Phase.TRACING)

    def _use_globals_named_in(self, frame: FrameType, phase: Phase) -> None:
        """For ``globals()["name"]`` in the root or a leaf. An attribute may hold the name too."""
        code, reach = frame.f_code, Reach()
        named = [*code.co_consts, *vars(self.session.call.module).values()]
        for name in {each for each in named if isinstance(each, str)} & frame.f_globals.keys():
            self.variables.add(reach, frame.f_globals, name, Origin.USER, code)
        scan = bytecode.scan(code)
        for name in named if scan.stored or scan.stores_anywhere else ():
            if isinstance(name, str):
                reach.entries.append(self.watcher.watch_variable(frame.f_globals, name))
        self.variables.use(reach, phase)

    def _assume_setting(self, getter: BuiltinFunctionType) -> bool:
        """Have the entry check ask the same question; say whether that is possible."""
        try:
            answer = getter()
        except Exception as error:  # any other error is about to meet the model's own call too
            return not isinstance(error, TypeError)  # it needs arguments, which are not reported
        if not isinstance(answer, structures.ATOMS):
            return False
        if self.regions.switches and any(w in getter.__name__ for w in ("grad", "autocast")):
            self.session.fail(Cause.VARIES, f"it asks {getter.__name__}() inside a region")
        namespace = ResultOf(getter, (), {}, f"{getter.__name__}()")
        fact = GlobalFact(namespace, getter.__name__, patterns.Equal(answer), True)
        self.ledger.assume_variable(fact)
        return True


def _is_at_a_yield(frame: FrameType) -> bool:
    return bytecode.scan(frame.f_code).step_at(frame.f_lasti).name in ("YIELD_VALUE", "NOP")
