"""With this folder on PYTHONPATH, Python loads the kernels that RB_KERNELS names."""

import importlib.util
import os
import sys

spec = importlib.util.spec_from_file_location("rbserver.table._native", os.environ["RB_KERNELS"])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
