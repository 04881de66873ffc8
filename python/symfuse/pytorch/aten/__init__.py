"""The lowerings of ATen's operators, by family. `registry.lowers` says how to add one."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
