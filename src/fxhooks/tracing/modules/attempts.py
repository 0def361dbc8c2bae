"""Running a module's code on proxies, and taking back what it has recorded if that fails."""

from collections.abc import Callable

import torch
from torch import nn

from fxhooks.tracing.cpython import frames
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.examples.watcher import Watcher
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.journal import Journal
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.session import OpenCall
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.decisions import Decisions


class Attempts:
    def __init__(
        self,
        decisions: Decisions,
        containers: Containers,
        watcher: Watcher,
        journal: Journal,
        auto_leaf: bool,
    ) -> None:
        self.session = decisions.session
        self.decisions = decisions
        self.containers = containers
        self.watcher = watcher
        self.journal = journal
        self.auto_leaf = auto_leaf

    def attempt(
        self,
        module: nn.Module,
        body: AnyFunction,
        args: Args,
        kwargs: Kwargs,
        open_call: Callable[[], OpenCall],
    ) -> object:
        """What ``body`` returns; or its failure, with all that it has recorded taken back."""
        mark, grad_mode = self.journal.mark(), torch.is_grad_enabled()
        self.journal.on_rollback(lambda: torch.set_grad_enabled(grad_mode))
        self.journal.on_rollback(self.containers.save([*args, *kwargs.values()]))
        call, caller = open_call(), self.session.call
        self.session.calls.append(call)
        try:
            return self.run(module, body, args, kwargs)
        except Untraceable as failure:
            if not self.auto_leaf:
                caller.failure = failure
                raise
            self.decisions.tentative.clear()
            self.journal.roll_back(mark)
            return failure
        finally:
            self.session.calls.pop()
            caller.containers.update(call.containers)

    def run(self, module: nn.Module, body: AnyFunction, args: Args, kwargs: Kwargs) -> object:
        """Call ``body`` for the call that is open. Any failure comes out as ``Untraceable``."""
        call, cls = self.session.call, type(module)
        call.watch([self.watcher.watch_namespace(module, "an attribute of the module")])
        if frames.origin_of_class(cls) is Origin.USER:
            call.watch([self.watcher.watch_namespace(cls, f"the class {cls.__name__}")])
        result = None
        try:
            result = body(*args, **kwargs)
            self.decisions.settle()
        except Untraceable as error:
            call.failure = call.failure or error
        except Exception as error:
            if call.failure is None:
                reason = f"tracing it raises {type(error).__name__}: {error}"
                call.failure = Untraceable(Cause.RAISES, reason, frames.raised_at(error))
                call.failure.raised = error
            call.failure.__cause__ = call.failure.__cause__ or error
        written = [each for each in call.watched.values() if each.settle()]
        if written and call.failure is None:
            reason = f"it depends on {written[0].name}, which is Python state that forward changes"
            call.failure = Untraceable(Cause.STATE, reason, frames.definition_of(module.forward))
        if call.failure is not None:
            if call.failure.path is None:
                call.failure.path = call.path
            raise call.failure
        return result
