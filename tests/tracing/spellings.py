"""Models that meet objects, functions, C, context managers, ``try`` and ``is``.

test_spellings.py loads a new copy of this file for each run, so a case may change its globals.
"""

import argparse
import collections
import configparser
import contextlib
import dataclasses
import enum
import fractions
import functools
import heapq
import io
import itertools
import operator
import queue
import random
import secrets
import threading
import types
import uuid
import weakref

import numpy as np
import torch
from fuzzing.props import make_counter
from torch import nn
from torch.nn import functional


class Case(nn.Module):
    recovers = False  # a `try` in the root's own body is traced on the path that succeeds
    needs_a_leaf = False  # the root cannot be one, so there it is refused

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.prepare()

    def prepare(self):
        pass

    def change(self):
        """Runs between calls."""


# Objects


class Knob:
    __slots__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain


class Dial:
    gain = 2

    @property
    def twice(self):
        return self.gain * 2

    @classmethod
    def of_class(cls):
        return cls.gain

    def __getitem__(self, key):
        return self.gain

    def __call__(self, x):
        return x * self.gain


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


@dataclasses.dataclass
class Options:
    mode: Mode = Mode.ADD
    gains: list = dataclasses.field(default_factory=lambda: [2])


FLAGS = argparse.Namespace(inner=types.SimpleNamespace(gain=2))
LAYERED = collections.ChainMap({}, {"gain": 2})
LOCAL = threading.local()
ARRAY = np.ones(4, "float32")


class SlotOfAnAttribute(Case):
    def prepare(self):
        self.knob = Knob(2)

    def forward(self, x):
        return x * self.knob.gain

    def change(self):
        self.knob.gain += 1


class PropertyOverAClassAttribute(Case):
    def prepare(self):
        self.dial = Dial()

    def forward(self, x):
        return x * self.dial.twice

    def change(self):
        Dial.gain += 1


class ClassMethod(PropertyOverAClassAttribute):
    def forward(self, x):
        return x * Dial.of_class()


class ItemThatAnInstanceStartsToShadow(PropertyOverAClassAttribute):
    def forward(self, x):
        return self.dial(x) + self.dial["any"]

    def change(self):
        self.dial.gain += 1


class NameInAString(PropertyOverAClassAttribute):
    def forward(self, x):
        return x * operator.attrgetter("ga" + "in")(Dial)


class EnumInADataclass(Case):
    def prepare(self):
        self.options = Options()

    def forward(self, x):
        gain = sum(self.options.gains)
        return x + gain if self.options.mode is Mode.ADD else x - gain

    def change(self):
        self.options.mode = Mode.SUBTRACT
        self.options.gains.append(1)


class NestedGlobal(Case):
    def forward(self, x):
        return x * FLAGS.inner.gain

    def change(self):
        FLAGS.inner.gain += 1


class GlobalByName(NestedGlobal):
    def forward(self, x):
        return x * globals()["FLAGS"].inner.gain


class LayeredDict(Case):
    def forward(self, x):
        return x * LAYERED["gain"]

    def change(self):
        LAYERED["gain"] += 1


class ThreadLocal(Case):
    def forward(self, x):
        return x * getattr(LOCAL, "gain", 2)

    def change(self):
        LOCAL.gain = getattr(LOCAL, "gain", 2) + 1


class GlobalArray(Case):
    def forward(self, x):
        return x * torch.tensor(ARRAY) + float(ARRAY[0])

    def change(self):
        ARRAY[0] += 1


class ParsedConfiguration(Case):
    def prepare(self):
        self.config = configparser.ConfigParser()
        self.config["model"] = {"gain": "2"}

    def forward(self, x):
        return x * self.config.getint("model", "gain")

    def change(self):
        self.config["model"]["gain"] += "1"


class WeakReference(Case):
    def prepare(self):
        self.dial = Dial()
        self.weak = weakref.ref(self.dial)

    def forward(self, x):
        return x * self.weak().gain

    def change(self):
        self.dial.gain += 1


class Bytes(Case):
    def prepare(self):
        self.table = bytearray([2])

    def forward(self, x):
        return x * self.table[0]

    def change(self):
        self.table[0] += 1


class CellOfAClosure(Case):
    def prepare(self):
        gain = 2

        def raise_gain():
            nonlocal gain
            gain += 1

        self.scale, self.change = lambda x: x * gain, raise_gain

    def forward(self, x):
        return self.scale(x)


class KeywordOfAPartial(Case):
    def prepare(self):
        self.act = functools.partial(functional.leaky_relu, negative_slope=0.5)

    def forward(self, x):
        return self.act(x)

    def change(self):
        self.act.keywords["negative_slope"] += 1


class Cycle(Case):
    needs_a_leaf = True

    def prepare(self):
        self.gains = itertools.cycle([1, 2, 3])

    def forward(self, x):
        for gain in self.gains:
            return x * gain


class Generator(Case):
    def prepare(self):
        self.gains = (each * each for each in range(1, 99))

    def forward(self, x):
        return x * self.gains.send(None)


class Ring(Case):
    def prepare(self):
        self.gains = collections.deque([1, 2, 3])

    def forward(self, x):
        self.gains.rotate()
        return x * self.gains[0]


# Functions, methods and classes


def squash(x, gain=2):
    return x.tanh() * gain


def pipeline(x):
    return squash(x) + 1


class Steps:
    def __init__(self, x):
        self.x = x

    def result(self):
        return self.x + 1

    @staticmethod
    def shift(x):
        return x + 1


class RedefinedFunction(Case):
    def forward(self, x):
        return pipeline(x)

    def change(self):
        globals()["squash"] = torch.sin


class ReplacedCode(RedefinedFunction):
    def change(self):
        squash.__code__ = (lambda x, gain=2: x.cos()).__code__


class ReplacedDefault(RedefinedFunction):
    def change(self):
        squash.__defaults__ = (5,)


class PatchedMethodOfAHelper(Case):
    def forward(self, x):
        return Steps.shift(Steps(x).result())

    def change(self):
        Steps.result = lambda self: self.x * 5


class PatchedStaticMethod(PatchedMethodOfAHelper):
    def change(self):
        Steps.shift = staticmethod(lambda x: x * 5)


class PatchedConstructor(PatchedMethodOfAHelper):
    def change(self):
        Steps.__init__ = lambda self, x: setattr(self, "x", -x)


class Parent(Case):
    def forward(self, x):
        return x + 1


class PatchedSuper(Parent):
    def forward(self, x):
        return super().forward(x) * 2

    def change(self):
        Parent.forward = lambda self, x: x - 1


class MethodSetOnTheInstance(Case):
    def step(self, x):
        return x + 1

    def forward(self, x):
        return self.step(x)

    def change(self):
        self.step = torch.cos


class ShadowedBuiltin(Case):
    def forward(self, x):
        return abs(x)

    def change(self):
        globals()["abs"] = torch.cos


def same_or_copy(items, x):
    return items if x.sum() > 0 else list(items)


class ListThatAHelperReturns(Case):
    def forward(self, x):
        items = [x]
        same_or_copy(items, x).append(x)
        return x * len(items)


def count_negatives(module, x):
    if x.sum() < 0:
        module.negatives += 1


class HelperThatSometimesWrites(Case):
    def prepare(self):
        self.negatives = 0

    def forward(self, x):
        count_negatives(self, x)
        return x + self.negatives


def activation_for(x):
    return torch.sin if x.sum() > 0 else torch.cos


class HelperThatReturnsAFunction(Case):
    def forward(self, x):
        return activation_for(x)(x)


class CellThatChangesAfterAHookIsAdded(Case):
    needs_a_leaf = True

    def forward(self, x):
        y, gain = self.fc(x), 1
        y.register_hook(lambda grad: grad * gain)
        gain = 5
        return y


# Calls into C


class PureCalls(Case):
    def forward(self, x):
        gain = functools.reduce(operator.mul, sorted(divmod(7, 2)))
        return x * gain * float(fractions.Fraction(1, 3)) + torch.tensor(np.log(3))


class Shuffle(Case):
    def forward(self, x):
        order = list(range(4))
        random.shuffle(order)
        return x[:, order]


class NumpyChoice(Case):
    def forward(self, x):
        return x[:, np.random.permutation(4)] * np.random.beta(1, 2)


class Entropy(Case):
    needs_a_leaf = True

    def prepare(self):
        self.log = types.SimpleNamespace(_seen=set())  # the harness skips what is private

    def forward(self, x):
        self.log._seen.add((uuid.uuid4(), secrets.token_hex()))
        return x * len(self.log._seen)


class Stream(Case):
    def prepare(self):
        self.stream = io.BytesIO(bytes(range(1, 99)))

    def forward(self, x):
        return x * self.stream.read(1)[0]


class Queue(Case):
    def prepare(self):
        self.jobs = queue.SimpleQueue()

    def forward(self, x):
        self.jobs.put(1)
        return x * self.jobs.qsize()


class OwnNumpyGenerator(Case):
    def prepare(self):
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        return x * self.generator.random()


class NewTorchGenerator(Case):
    def forward(self, x):
        generator = torch.Generator().manual_seed(1)
        return x + torch.rand(4, generator=generator) * torch.rand(4, generator=generator)


class ArrayOfASize(Case):
    def forward(self, x):
        sizes = np.zeros(len(x))
        sizes[0] = len(x)
        return torch.tensor(sizes)


class ThroughNumpy(Case):
    def forward(self, x):
        return self.fc(x) + torch.as_tensor(np.sort(x.detach().numpy(), axis=0)[::-1].copy())


# Context managers


class Boost:
    def __enter__(self):
        FLAGS.inner.gain *= 10

    def __exit__(self, *error):
        FLAGS.inner.gain //= 10


@contextlib.contextmanager
def frozen():
    with torch.no_grad():
        yield 3


class ContextOfItsOwn(NestedGlobal):
    def forward(self, x):
        with Boost():
            y = x * FLAGS.inner.gain
        return y + FLAGS.inner.gain


class GeneratorRoundARegion(Case):
    def forward(self, x):
        with frozen() as gain:
            y = self.fc(x) * gain
        return self.fc(x) * y


class StackOfContexts(Case):
    def forward(self, x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            y = self.fc(x)
        return self.fc(x) * y


class ForkedGenerator(Case):
    def forward(self, x):
        with torch.random.fork_rng(devices=[]):
            noise = torch.rand(4)
        return x * noise + torch.rand(4)


class SavedTensors(Case):
    def forward(self, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
            return self.fc(x).sin()


class DefaultDevice(Case):
    def forward(self, x):
        with torch.device("meta"):
            empty = torch.zeros(4)
        return x + empty.is_meta


# Recovering from errors


class HandlerWithElse(Case):
    recovers = True

    def forward(self, x):
        try:
            y = x[2]
        except IndexError:
            return -x
        else:
            return x * y


class Suppress(Case):
    recovers = True

    def forward(self, x):
        with contextlib.suppress(RuntimeError):
            x = x + torch.ones(3, 1)
        return x


class HandlerRoundNumbers(Case):
    recovers = True

    def forward(self, x):
        try:
            gain = 1 / (len(x) - 2)
        except ZeroDivisionError:
            gain = 9
        return x * gain


def third_row(x):
    try:
        return x[2]
    except LookupError:
        return x[0]


class HandlerInAHelper(Case):
    def forward(self, x):
        return self.fc(third_row(x))


class DefaultOfGetattr(Case):
    def forward(self, x):
        return x * getattr(x, "gain", 2) * getattr(self.fc.weight, "gain", 3)

    def change(self):
        self.fc.weight.gain = 7


# Identity, patterns and classes of computed values


class Sometimes(nn.Module):
    def forward(self, x):
        return None if x.sum() < 0 else x * 2


class NoneFromALeaf(Case):
    def prepare(self):
        self.sometimes = Sometimes()

    def forward(self, x):
        found = [self.sometimes(x), x]
        return sum(each for each in found if each is not None)


class Gradient(Case):
    def forward(self, x):
        return self.fc(x) if self.fc.bias.grad is None else self.fc(x) + self.fc.bias.grad


class SameAfterConversion(Case):
    def forward(self, x):
        y = x.float()
        return x * 2 if y is x else x


class SameInAnExpression(Case):
    def forward(self, x):
        return x * 2 if x.contiguous() is x else x


class SameByOperator(Case):
    def forward(self, x):
        return x * 2 if operator.is_(x.to(torch.float32), x) else x


class WeightsThatAreTiedLater(Case):
    def prepare(self):
        self.other = nn.Linear(4, 4)
        self.spare = [self.fc.weight, self.other.weight]

    def forward(self, x):
        return x * 2 if self.fc.weight is self.other.weight else x

    def change(self):
        self.other.weight = self.spare[0]
        self.spare.reverse()


class LoopOverWeightsThatAreTiedLater(WeightsThatAreTiedLater):
    def forward(self, x):
        return x + sum(each.sum() for each in self.parameters())


class ReadOnlyView(Case):
    def prepare(self):
        self.table = {"gain": 2}
        self.view = types.MappingProxyType(self.table)

    def forward(self, x):
        return x * self.view["gain"]

    def change(self):
        self.table["gain"] += 1


class ClassAttributeInAGenerator(Case):
    gain = 2

    def forward(self, x):
        return sum(each * type(self).gain for each in (x, x))

    def change(self):
        type(self).gain += 1


class ListThatIsShuffled(Case):
    def prepare(self):
        self.order = [0, 1, 2, 3]

    def forward(self, x):
        random.shuffle(self.order)
        return x[:, self.order]


class CachedProperty(Case):
    @functools.cached_property
    def noise(self):
        return torch.rand(4)

    def forward(self, x):
        return self.fc(x) * self.noise

    def change(self):
        del self.noise


class FunctionalGradient(Case):
    def forward(self, x):
        return torch.func.grad(lambda each: self.fc(each).square().sum())(x)


HEAP = []


class HandlerRoundAGlobal(Case):
    def push(self):
        try:
            heapq.heappush(HEAP, 2)
        except Exception:
            return

    def forward(self, x):
        self.push()
        return x * len(HEAP)


class OperationInAForkedGenerator(Case):
    def forward(self, x):
        with torch.random.fork_rng([]):
            return functional.dropout(x, 0.5, self.training)


DRAWS = types.SimpleNamespace(count=0)


def draw(model, x):
    gain = random.random()
    DRAWS.count += 1
    return model.fc(x) * gain


class HelperThatDrawsAndCounts(Case):
    def forward(self, x):
        return draw(self, x) * random.random()


COUNTER = make_counter()


def jitter(x):
    try:
        x = x * random.random()
    finally:
        count = COUNTER()
    return x * count


class CleanupAfterWhatIsKeptWhole(Case):
    def forward(self, x):
        return jitter(x)


class SameInOneBranch(Case):
    def forward(self, x):
        y = x.float()
        return x * 2 if (y if len(x) == 3 else -x) is x else x


class SameThroughABranch(Case):
    def forward(self, x):
        y = x.float() if len(x) == 3 else -x
        gain = 2 if y is x else 1
        y = None
        return x * gain


class BufferThatIsReplacedInItsOwnUpdate(Case):
    def prepare(self):
        self.register_buffer("total", torch.ones(4))

    def halve(self):
        self.total = self.total / 2
        return 1

    def forward(self, x):
        self.total += self.halve()
        return x * self.total.sum()


class SameInAList(Case):
    needs_a_leaf = True

    def forward(self, x):
        both = [x, x.float()]
        return x * 2 if both[0] is both[1] else x


class SameAsAKey(Case):
    needs_a_leaf = True

    def forward(self, x):
        return x * {x: 2}.get(x.float(), 3)


class TypeOfAPower(Case):
    def forward(self, x):
        return x * isinstance(2 ** (len(x) - 3), int)


class PatternOfAShape(Case):
    def forward(self, x):
        match x.shape:
            case (2, _):
                return -x
            case (height, 4):
                return x * height
        return x


class PatternOfADtype(Case):
    def forward(self, x):
        match x.dtype, x.dim():
            case torch.float32, int():
                return x * 2
        return x


class NameOfAClass(Case):
    def forward(self, x):
        names = [each.__class__.__name__ for each in (x, x.shape, x.size(0), self.fc.weight)]
        return x * len("".join(names))


class FlagInAContainer(Case):
    def forward(self, x):
        flags = {"tall": x.shape[0] > 2}
        return x * 2 if flags["tall"] is True else x
