"""Coverage for libFuzzer. Atheris's import hook would miss an editable install."""

import gc
import types

import atheris


def instrument_the_project():
    for found in gc.get_objects():
        if isinstance(found, types.FunctionType) and str(found.__module__).startswith(
            ("rbserver", "rbclient")
        ):
            atheris.instrument_func(found)
