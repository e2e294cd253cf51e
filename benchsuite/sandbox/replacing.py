"""Replaces functions in the running process, also where a module has already imported them by name."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import update_wrapper
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


class _Replacement:
    """Like a built-in function, and unlike a Python one, it does not become a method inside a class."""

    def __init__(self, original: Function, new: Function) -> None:
        update_wrapper(self, original, updated=())
        self._original, self._new = original, new
        self._torchdynamo_disable = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._new(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """For the methods of a class that was replaced."""
        if name.startswith("_") or not isinstance(self._original, type):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __reduce__(self) -> str:
        return self._original.__qualname__

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(self._original, type) and isinstance(instance, self._original)


def replace_everywhere(replacements: Mapping[Function, Function]) -> None:
    new = {id(original): _Replacement(original, function) for original, function in replacements.items()}
    for name, module in sys.modules.copy().items():
        if not issubclass(type(module), ModuleType) or name.startswith("benchsuite.sandbox"):
            continue
        names = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module import its parts.
        if not new.keys().isdisjoint(map(id, names.values())):
            names.update({key: new[id(value)] for key, value in names.items() if id(value) in new})
    # From Python 3.13 on, the classes of `glob` hold such functions too.
    for kind in (each for each in vars(sys.modules.get("glob", os)).values() if isinstance(each, type)):
        for key, value in list(vars(kind).items()):
            if isinstance(value, staticmethod) and id(value.__func__) in new:
                setattr(kind, key, new[id(value.__func__)])
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        abilities.update([new[id(function)] for function in abilities if id(function) in new])


def after_import(hooks: Mapping[str, Callable[[ModuleType], None]]) -> None:
    """Call each hook with its module, now or once that is imported. A finder would miss modules that others find."""
    for name in hooks.keys() & sys.modules.keys():
        hooks[name](sys.modules[name])
    machinery: Any = sys.modules["_frozen_importlib"]
    load = machinery._load_unlocked

    def load_and_call(spec: Any) -> Any:
        module = load(spec)
        if spec.name in hooks:
            hooks[spec.name](module)
        return module

    machinery._load_unlocked = load_and_call
