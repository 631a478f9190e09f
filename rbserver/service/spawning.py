"""Running one of this package's functions in a process of its own."""

import json
import sys

# Packages may have been found through this process's own additions to its path. They come last,
# where they hide no standard module. The working directory, which -c puts first, is left out.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import importlib, json; sys.path += json.loads(sys.argv[2]); "
    "sys.exit(importlib.import_module(sys.argv[1]).main(*sys.argv[3:]))"
)


def command(module: str, *arguments: object) -> list[str]:
    """That calls `module.main` with the arguments as strings, and exits with its result."""
    path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
    return [sys.executable, "-c", _BOOT, module, path, *map(str, arguments)]
