"""The names of ``compat/`` under one roof, until their users import them from there."""

# ruff: noqa: F403
from fxhooks.compat.compilers import *
from fxhooks.compat.dispatcher import *
from fxhooks.compat.fx_internals import *
from fxhooks.compat.module_view import *
from fxhooks.compat.nn_internals import *
from fxhooks.compat.pytrees import *
