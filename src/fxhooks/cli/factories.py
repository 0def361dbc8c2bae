"""Building a model from the user's code: ``file.py:Name(width=7)`` or ``package.module:name``."""

import ast
import importlib
import importlib.util
import inspect
import operator
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from torch import nn

from fxhooks.cli.usage import UsageError
from fxhooks.errors import suggest
from fxhooks.objects.nesting import Args, Kwargs


def build(source: str, call: str | None) -> nn.Module:
    """The model that ``call`` names in the file or module ``source``; if empty, its only one."""
    name, args, kwargs = _parse_call(call) if call else ("", (), {})
    sys.path.insert(0, os.getcwd())  # `python -m` looks there, and a console script does not
    is_file = source.lower().endswith(".py")
    module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    name = name or _only_model(source, module)
    try:
        found: object = operator.attrgetter(name)(module)
    except AttributeError as error:
        known = [each for each in vars(module) if not each.startswith("_")]
        raise UsageError(f"{source} has no attribute {name!r}. {suggest(name, known)}") from error
    if callable(found) and not isinstance(found, nn.Module):
        signature = inspect.signature(found)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            named = (each for each in signature.parameters.values() if str(each)[0] != "*")
            required = ", ".join(f"{each.name}=..." for each in named if each.default is each.empty)
            raise UsageError(
                f"Cannot call {name}: {error}. Give its arguments as literals, in quotes: "
                f"'{source}:{name}({required})'."
            ) from error
        found = found(*args, **kwargs)
    elif args or kwargs:
        raise UsageError(f"{source}:{name} is already built, and takes no arguments.")
    if not isinstance(found, nn.Module):
        raise UsageError(f"{source}:{name} gives a {type(found).__name__}, not an nn.Module.")
    return found


def _parse_call(text: str) -> tuple[str, Args, Kwargs]:
    """Nothing in ``text`` is run: its arguments must be literals."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        call = tree if isinstance(tree, ast.Call) else ast.Call(tree, [], [])
        name = ast.unparse(call.func)
        kwargs = {each.arg or "**": ast.literal_eval(each.value) for each in call.keywords}
        if not all(map(str.isidentifier, [*name.split("."), *kwargs])):
            raise ValueError(text)
        return name, tuple(map(ast.literal_eval, call.args)), kwargs
    except (SyntaxError, ValueError, TypeError) as error:
        raise UsageError(
            f"{text!r} must be a name, or a call with literal arguments such as Net(width=7). "
            "For other arguments, write a function that builds the model, and name that."
        ) from error


def _only_model(source: str, module: ModuleType) -> str:
    classes = {
        value: name
        for name, value in reversed(vars(module).items())
        if isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__ == module.__name__
    }
    built = [name for name, value in vars(module).items() if isinstance(value, nn.Module)]
    names = sorted(classes.values()) or built
    if len(names) == 1:
        return names[0]
    found = f"several models: {', '.join(names)}" if names else "no subclass of nn.Module"
    raise UsageError(f"{source} defines {found}. Name a class or a function, as in {source}:NAME.")


def _import_file(path: Path) -> ModuleType:
    """Import a file so that it finds its neighbours, also by relative imports in a package."""
    if not path.is_file():
        raise UsageError(f"There is no file {str(path)!r}.")
    path = path.resolve()
    root, packages = path.parent, ""
    while (root / "__init__.py").is_file() and root.name and "." not in root.name:
        root, packages = root.parent, f"{root.name}.{packages}"
    sys.path[:0] = [str(root), str(path.parent)]
    name = f"{packages}{path.stem}".removesuffix(".__init__")
    if packages and path.suffix == ".py" and "." not in path.stem:
        # The package's __init__.py runs first, and may itself import the file.
        module = importlib.import_module(name)
        if path.samefile(module.__file__ or root):
            return module
    while name in sys.modules:  # a file called `types.py` must not replace Python's own
        name += "_"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
