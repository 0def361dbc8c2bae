"""What is done as each function of the model starts and ends, and at each call into C."""

import contextlib
import contextvars
import inspect
import logging
import os
import random
import sys
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType

import torch
from torch import compiler

from fxhooks.assumptions.facts import ENVIRONMENT, NOT_COMPILED, AmbientFact, GlobalFact, ResultOf
from fxhooks.compat import fx_internals
from fxhooks.objects import patterns, structures
from fxhooks.tracing.catching.context_variables import ContextVariables
from fxhooks.tracing.catching.functions import Functions, is_autograd_apply
from fxhooks.tracing.catching.regions import Regions, origin_of_generator
from fxhooks.tracing.catching.surroundings import Surroundings
from fxhooks.tracing.catching.variables import Reach
from fxhooks.tracing.cpython import bytecode, frames, purity
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.cpython.purity import CallIntoC
from fxhooks.tracing.examples.evaluation import OperationMode
from fxhooks.tracing.examples.sandbox import CannotTry
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.options import AnyFunction
from fxhooks.tracing.values import handlers
from fxhooks.tracing.values.recorder import Recorder, RecorderClient

_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_QUESTIONS = (compiler.is_compiling, compiler.is_dynamo_compiling, compiler.is_exporting)
_ASKS_FOR_A_COMPILER = [each.__code__ for each in _QUESTIONS]
_ALL_OFFSETS = [range(sys.maxsize)]
_YIELDS = ("YIELD_VALUE", "NOP", "LOAD_CONST")  # Python 3.10 steps back from `yield from`
_DELEGATIONS = ("SEND", "YIELD_FROM")
# These contexts change no setting themselves, so the code that they run is traced like any other.
_TRANSPARENT = (contextlib.nullcontext, contextlib.ExitStack, contextlib.closing)


class Monitor(RecorderClient):
    """The listener of the profile function, which reports what no proxy can notice.

    It builds the other parts of ``catching/``, and passes each event to those that need it.

    When a function starts, its globals and its closure are patched, watched and assumed
    (``surroundings.py``). When C code is called, ``purity.py`` says whether the call may simply
    run. If it may not, the running function is blamed while tracing, and is later kept whole;
    while a leaf runs on example values, ``CannotTry`` ends that run before the call is made.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.regions = Regions(recorder)
        self.functions = Functions(self.regions)
        self.surroundings = Surroundings(self.functions)
        self.variables = self.surroundings.variables
        self.context_variables = ContextVariables(recorder)
        self._met: dict[int, tuple[CodeType, Reach]] = {}  # holding the code keeps its id in use
        # The open contexts whose `__exit__` acts on an error, each with the frame that it covers
        self._catching: list[tuple[object, FrameType]] = []
        recorder.evaluator.context_variables = self.context_variables.examples
        self.session.listener = self

    def install(self, stack: contextlib.ExitStack, record_checkpoint: AnyFunction) -> None:
        """Make the patches for the rules, and open the modes that ``stack`` is to close."""
        stack.enter_context(self.regions.installed())
        self.functions.install(record_checkpoint)
        self.recorder.evaluator.install()
        stack.enter_context(OperationMode(self.session, self.recorder.torch_function))

    def on_error(self, error: Exception) -> None:
        reason = f"the tracer could not follow it ({type(error).__name__}: {error})"
        self.session.flag(Cause.UNSUPPORTED, reason)

    def on_call(self, frame: FrameType, origin: Origin, phase: Phase) -> None:
        code, session = frame.f_code, self.session
        if id(code) not in self._met:
            session.functions.meet(frame)
            if origin is not Origin.TORCH:
                self.watcher.note_code(code)
            self._met[id(code)] = code, self.surroundings.of_function(frame, origin)
        self.variables.use(self._met[id(code)][1], phase)
        if origin > Origin.TORCH:
            session.interrupts.deliver()
            if code.co_freevars and not session.functions.is_local(code):
                self.variables.use(self.surroundings.of_closure(frame, origin), phase)
        elif code in _ASKS_FOR_A_COMPILER and frames.is_the_models(frame.f_back or frame):
            self.ledger.assume_ambient(NOT_COMPILED)
        if phase is Phase.TRACING:
            self._on_traced_call(frame, origin)
        elif origin >= Origin.TORCH and purity.unreported_write(frame):
            raise CannotTry
        self.watcher.refuse_unshared()
        self.surroundings.on_start(frame, phase)  # last: a call that is aborted has no `on_return`

    def _on_traced_call(self, frame: FrameType, origin: Origin) -> None:
        code, session, caller = frame.f_code, self.session, frame.f_back or frame
        if code in fx_internals.ASKS_FOR_FX and frames.is_the_models(caller):
            self.ledger.has_guessed |= fx_internals.is_fx_tracing()
        elif code is _READ_ENVIRONMENT:
            key = frame.f_locals["key"]
            self.ledger.assume_ambient(AmbientFact(ENVIRONMENT, (key,), os.environ.get(key)))
        elif code.co_name in ("__enter__", "__exit__") and code.co_argcount:
            self._on_context(frame, caller, origin)
        if origin < Origin.TORCH:
            return
        scan = bytecode.scan(code)
        if where := purity.unreported_write(frame):
            failure = Untraceable(Cause.EFFECT, "it may write to a file from C", where)
            failure.suspects, failure.needs_own_forward = session.suspects(), True
            raise session.blame(failure)
        self.recorder.identity.check_locals(frame)
        if scan.unknown:
            reason = f"it has the instruction {scan.unknown[0]}, which this release does not know"
            session.flag(Cause.UNSUPPORTED, reason, needs_own_forward=True)
        if origin is Origin.TORCH:
            return
        self.variables.refuse_hidden_state(*code.co_names, *code.co_consts)
        if scan.compares_items and session.can_keep_whole:
            session.flag(Cause.UNSUPPORTED, "it tests the identity of an item of a container")
        self._note_handlers(frame)
        if scan.recovering:
            for name, value in self._met[id(code)][1].not_understood.items():
                if isinstance(value, list | dict | set):  # code in C rejects what stands in for it
                    session.flag(Cause.UNSUPPORTED, f"it catches errors, and changes `{name}`")

    def on_return(self, frame: FrameType, result: object, origin: Origin, phase: Phase) -> None:
        code, caller = frame.f_code, frame.f_back or frame
        self.surroundings.on_end(frame)
        if phase is not Phase.TRACING:
            return
        if self.session.call.recovering.get(frame):
            self._leave_handlers(frame, caller)
        if origin >= Origin.TORCH:
            self.recorder.identity.check_locals(frame)
            self.recorder.identity.check_returned(result, caller)
        # A function of PyTorch may have assigned to a setting, as `set_fastpath_enabled` does. The
        # model could set that back before its module's call ends, so it is checked now.
        assigned = self._met[id(code)][1].entries if origin is Origin.TORCH else ()
        if assigned and frames.is_the_models(caller) and any(each.settle() for each in assigned):
            handlers.refuse_setting(self.session, code.co_name)

    def _note_handlers(self, frame: FrameType) -> None:
        """Tell the running call at which offsets of ``frame`` an error would be handled."""
        spans = bytecode.scan(frame.f_code).recovering if frames.is_the_models(frame) else []
        if any(frame is covered for _, covered in self._catching):
            spans = _ALL_OFFSETS
        if spans:
            self.session.call.recovering[frame] = spans
        else:
            self.session.call.recovering.pop(frame, None)

    def _leave_handlers(self, frame: FrameType, caller: FrameType) -> None:
        """Stop applying the handlers of a frame that returns or yields.

        The generator of a context manager is the exception: its handlers cover the ``with`` block.
        """
        is_paused = frame.f_code.co_flags & inspect.CO_GENERATOR and _is_at(frame, _YIELDS)
        recovering, user = self.session.call.recovering, _user_of_context(caller)
        if not (is_paused and user):
            del recovering[frame]
        elif any(span.start > user.f_lasti for span in recovering.get(user, ())):
            # The block may have a `try`, whose handler a graph would run after this one.
            recovering[frame] = _ALL_OFFSETS
        if not is_paused:  # a context that it leaves open, as `enter_context` does, passes on
            self._catching = [(c, caller if f is frame else f) for c, f in self._catching]
            if any(caller is covered for _, covered in self._catching):
                self._note_handlers(caller)

    def _on_context(self, frame: FrameType, caller: FrameType, origin: Origin) -> None:
        """``frame`` runs the ``__enter__`` or the ``__exit__`` of a context manager in Python."""
        context = frame.f_locals[frame.f_code.co_varnames[0]]
        if isinstance(context, _TRANSPARENT) or self.regions.understands(context):
            return
        if frame.f_code.co_name == "__exit__":
            for index in [i for i, (each, _) in enumerate(self._catching) if each is context][-1:]:
                self._note_handlers(self._catching.pop(index)[1])
            return
        made_by = origin_of_generator(context)
        leave = getattr(inspect.unwrap(type(context).__exit__), "__code__", None)
        acts_on_errors = not made_by and leave and bytecode.scan(leave).acts_on_an_error()
        if acts_on_errors and (origin > Origin.TORCH or isinstance(context, contextlib.suppress)):
            self._catching.append((context, caller))
            self._note_handlers(caller)
        elif (made_by or origin) <= Origin.TORCH and frames.enters_for_the_model(caller):
            name = context.gen.__name__ if made_by else type(context).__name__
            reason = f"it enters the context manager {name}"
            self.session.fail(Cause.EFFECT, reason, opaque=type(context))

    def on_builtin(self, frame: FrameType, builtin: BuiltinFunctionType, phase: Phase) -> None:
        session, owner, name = self.session, builtin.__self__, builtin.__name__
        self.recorder.identity.is_in_isinstance = name in ("isinstance", "_abc_instancecheck")
        self.watcher.note_builtin(builtin)
        if isinstance(owner, (random.Random, torch.Generator)):
            self.watcher.watch(owner, "a random generator")
        is_lock = isinstance(owner, purity.LOCKS)
        if builtin is globals and (phase is Phase.EVALUATING or not session.can_keep_whole):
            self._use_globals_named_in(frame, phase)
        elif phase is Phase.EVALUATING:
            if self._cannot_be_tried(frame, builtin):
                raise CannotTry
        elif isinstance(owner, contextvars.ContextVar):
            self._on_context_variable(owner, name)
        elif type(owner) is torch.device or (is_lock and frame.f_globals is vars(logging)):
            # As a context, a device is a function mode, which hands each operation the device. And
            # the lock of `logging` guards the table of loggers, and none of the model's code.
            pass
        elif name == "__exit__" or (name == "release" and is_lock):
            # Only the end of such a block is reported. That must still run, to free the lock.
            opaque = owner if id(owner) in self.watcher.sources else None
            session.flag(Cause.HANDLER, f"it enters a {type(owner).__name__}", opaque=opaque)
        elif (kind := purity.classify(builtin)) is CallIntoC.SETTER:
            raise handlers.refuse_setting(session, name)
        elif kind is CallIntoC.GETTER and self._assume_setting(builtin):
            pass
        elif kind is not CallIntoC.PURE or is_autograd_apply(builtin):
            reason = f"it calls {name}(), which may not do the same at each call"
            # In the root, the next pass makes a node of the call, or of each use of the object.
            opaque = builtin if isinstance(owner, ModuleType | None) else owner
            session.fail(Cause.EFFECT, reason, opaque=opaque, needs_own_forward=True)

    def _cannot_be_tried(self, frame: FrameType, builtin: BuiltinFunctionType) -> bool:
        owner, watcher, kind = builtin.__self__, self.watcher, purity.classify(builtin)
        if isinstance(owner, purity.LOCKS):  # a run that is cut short would leave it locked
            return builtin.__name__ in ("acquire", "release") and frames.is_the_models(frame)
        if kind is CallIntoC.UNKNOWN:  # it must not change what was there before and is not watched
            is_old = id(owner) in watcher.sources and not isinstance(owner, type | ModuleType)
            return is_old and id(owner) not in watcher.entries
        return kind is CallIntoC.IRREVERSIBLE and purity.is_irreversible(builtin, frame)

    def _on_context_variable(self, variable: contextvars.ContextVar[object], method: str) -> None:
        if method == "reset":
            self.context_variables.before_reset(variable)
        elif method == "get" and self.context_variables.is_from_outside(variable):
            reach = Reach()
            call = ResultOf(structures.current_value, (variable,), {}, variable.name)
            self.variables.add(reach, call, variable.name, Origin.USER)
            self.variables.use(reach, Phase.TRACING)

    def _use_globals_named_in(self, frame: FrameType, phase: Phase) -> None:
        """Watch and assume the globals that ``globals()[name]`` may reach, in the root or a leaf.

        The name may be any string among the function's constants or the module's attributes.
        """
        code, reach, scan = frame.f_code, Reach(), bytecode.scan(frame.f_code)
        for name in (*code.co_consts, *vars(self.session.call.module).values()):
            if isinstance(name, str) and name in frame.f_globals:
                self.variables.add(reach, frame.f_globals, name, Origin.USER, code)
            if isinstance(name, str) and (scan.stored or scan.stores_anywhere):
                reach.entries.append(self.watcher.watch_variable(frame.f_globals, name))
        self.variables.use(reach, phase)

    def _assume_setting(self, getter: BuiltinFunctionType) -> bool:
        """Have the entry check ask the same question; say whether that is possible."""
        try:
            answer, name = getter(), getter.__name__
        except Exception as error:  # any other error is about to meet the model's own call too
            return not isinstance(error, TypeError)  # it needs arguments, which are not reported
        if not isinstance(answer, structures.ATOMS):
            return False
        if self.regions.switches and ("grad" in name or "autocast" in name):
            self.session.fail(Cause.VARIES, f"it asks {name}() inside a region")
        call = ResultOf(getter, (), {}, f"{name}()")
        self.ledger.assume_variable(GlobalFact(call, name, patterns.Equal(answer), True))
        return True


def _is_at(frame: FrameType, opnames: tuple[str, ...]) -> bool:
    return bytecode.scan(frame.f_code).step_at(frame.f_lasti).name in opnames


def _user_of_context(frame: FrameType) -> FrameType | None:
    """The frame with the ``with`` block, if ``frame`` resumes a context manager's generator.

    Such a generator waits inside its ``try`` while the block runs, and is sent the block's error.
    """
    while frame.f_back and _is_at(frame, _DELEGATIONS):
        frame = frame.f_back
    if frame.f_code.co_name != "__enter__":
        return None
    while frame.f_back and frame.f_code.co_name in ("__enter__", "enter_context"):
        frame = frame.f_back
    return frame
