"""Declare and install wrappers around vLLM's functions."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import wrapt

from vllm_tppad.errors import SeamMoved

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])
_found: set[tuple[type, str, Callable[..., Any]]] = set()


@dataclass
class Seam:
    """One function of vLLM, and our wrapper, which is called as `wrapper(original, *args, **kwargs)`."""

    module: str
    path: str
    parameters: tuple[str, ...]
    wrapper: Callable[..., Any]
    installed: bool = False

    def __str__(self) -> str:
        return f"{self.module}:{self.path}"

    def find(self) -> tuple[Any, str, Any]:
        """The function's owner, its name and the function, if it is still as we know it."""
        try:
            owner, name, found = wrapt.resolve_path(importlib.import_module(self.module), self.path)
        except (ImportError, AttributeError) as error:
            raise self._moved("is gone") from error
        signature = inspect.signature(getattr(found, "__func__", found))
        if missing := [name for name in self.parameters if name not in signature.parameters]:
            raise self._moved(f"no longer takes {', '.join(missing)}")
        return owner, name, found

    def install(self) -> None:
        if self.installed:
            return
        owner, name, found = self.find()
        wrapped = _wrapped(getattr(found, "__func__", found), self.wrapper)
        setattr(
            owner, name, type(found)(wrapped) if isinstance(found, staticmethod | classmethod) else wrapped
        )
        self.installed = True

    def _moved(self, how: str) -> SeamMoved:
        from vllm import __version__

        return SeamMoved(
            f"vllm-tppad needs {self} for this configuration, and in vLLM {__version__} it {how}. "
            "Upgrade vllm-tppad, or use vLLM 0.36."
        )


class Seams(list[Seam]):
    """The seams of one patch file. Importing that file changes nothing in vLLM."""

    def wrap(self, target: str, *parameters: str) -> Callable[[Wrapper], Wrapper]:
        """Declare a wrapper for `module:Class.function`, which must take the named parameters."""

        def declare(wrapper: Wrapper) -> Wrapper:
            module, path = target.split(":")
            self.append(Seam(module, path, parameters, wrapper))
            return wrapper

        return declare

    def install(self) -> None:
        """Install every seam now, or raise `SeamMoved`. Doing it again changes nothing."""
        for seam in self:
            seam.install()

    def install_imported(self) -> None:
        """Like `install`, for seams in modules that only some models use."""
        Seams(seam for seam in self if seam.module in sys.modules).install()

    def install_on_import(self) -> None:
        """Install each seam when vLLM imports its module.

        A model that does not need us must start even if a seam has moved, so that is only logged here.
        Whoever comes to depend on these seams calls `install`, which raises.
        """

        def attempt(seam: Seam, module: object) -> None:
            try:
                seam.install()
            except SeamMoved as error:
                logger().warning("%s", error)

        for seam in self:
            wrapt.register_post_import_hook(functools.partial(attempt, seam), seam.module)


def wrap_once(owner: type, name: str, wrapper: Callable[..., Any], *leading: Any) -> None:
    """Wrap a method of a class that is found at run time, as `wrapper(*leading, original, ...)`."""
    if (owner, name, wrapper) not in _found:
        _found.add((owner, name, wrapper))
        setattr(owner, name, _wrapped(getattr(owner, name), functools.partial(wrapper, *leading)))


def wrap_own(layer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method of one object, as `wrapper(original, layer, ...)`. Others of its class pay nothing."""
    setattr(layer, name, functools.partial(wrapper, getattr(type(layer), name), layer))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


def logger() -> Any:
    from vllm.logger import init_logger

    return init_logger("vllm.tppad")


def arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments by name, however they were passed."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound
