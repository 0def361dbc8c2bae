"""The former name of ``packing``, by which the table of saved names still finds it."""

from fxhooks.features.packing import *  # noqa: F403
