"""Samplers pick the rows of a batch. A server needs the built-in ones too, so they are its."""

from rbclient.samplers.prioritized import Prioritized
from rbserver.table.samplers.base import Sampler
from rbserver.table.samplers.passes import WithoutReplacement
from rbserver.table.samplers.uniform import Uniform

__all__ = ["Prioritized", "Sampler", "Uniform", "WithoutReplacement"]
