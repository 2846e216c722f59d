"""The registry of networks: the model class for each network and task, and for each stored class name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from pyg_dense.nn.models.base import PointModel

ModelClass = TypeVar("ModelClass", bound=type[PointModel])


class _Entry(NamedTuple):
    model_class: type[PointModel]
    model_args: dict[str, Any]


_CLASSES: dict[str, type[PointModel]] = {}
_NETWORKS: dict[str, dict[str, _Entry]] = {}


def register_model(
    network: str | None = None, task: str | None = None, **model_args: Any
) -> Callable[[ModelClass], ModelClass]:
    """A class decorator that lets ``load_model`` rebuild the class by its name.

    With ``network`` and ``task``, ``create_model(network, task)`` also builds it, with ``model_args`` as
    defaults. The decorator can be stacked; the innermost one sets the class's ``network`` and ``task``.
    """
    if task is not None and network is None:
        raise ValueError(f"'task' ('{task}') was given without 'network'")

    def register(model_class: ModelClass) -> ModelClass:
        name = model_class.__name__
        entry = _NETWORKS.get(network or "", {}).get(task or "")
        # Reloading a module, or running a notebook cell again, may replace a class of the same name.
        for other in (_CLASSES.get(name), entry and entry.model_class):
            if other and (other.__module__, other.__name__) != (model_class.__module__, name):
                raise ValueError(
                    f"cannot register {name}: its name, or its network and task, are already registered "
                    f"for {other.__module__}.{other.__name__}"
                )
        if network is not None and _CLASSES.get(name) is not model_class:
            model_class.network, model_class.task = network, task or model_class.task
        _CLASSES[name] = model_class
        if network is not None and task is not None:
            _NETWORKS.setdefault(network, {})[task] = _Entry(model_class, model_args)
        return model_class

    return register


def list_networks() -> list[str]:
    """The names that ``create_model`` accepts."""
    return sorted(_NETWORKS)


def has_model(network: str, task: str) -> bool:
    return task in _NETWORKS.get(network, {})


def get_model_class(name: str) -> type[PointModel]:
    """The registered class whose ``__name__`` is ``name``."""
    if name not in _CLASSES:
        raise ValueError(f"no model class '{name}' is registered: import the module that registers it")
    return _CLASSES[name]


def is_registered(model_class: type) -> bool:
    """Whether ``get_model_class`` returns exactly this class. A subclass needs its own registration."""
    return _CLASSES.get(model_class.__name__) is model_class


def create_model(
    network: str, task: str, data_args: Mapping[str, Any] | None = None, /, **model_args: Any
) -> PointModel:
    """A new model of ``network`` for ``task``.

    Args:
        data_args: What the data determine, such as ``num_classes``, ``num_categories`` and ``in_channels``.
            Those that the constructor does not take, or that the registration sets, are ignored.
        model_args: Constructor arguments, which take precedence. An unknown name raises ``ValueError``.
    """
    if network not in _NETWORKS:
        raise ValueError(f"'network' must be one of {', '.join(list_networks())}, not '{network}'")
    if task not in _NETWORKS[network]:
        raise ValueError(f"'{network}' has models for {', '.join(_NETWORKS[network])}, but not for '{task}'")
    model_class, defaults = _NETWORKS[network][task]
    signature = inspect.signature(model_class)
    accepted = {name: value for name, value in (data_args or {}).items() if name in signature.parameters}
    arguments = accepted | defaults | model_args
    try:
        signature.bind(**arguments)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise ValueError(f"{model_class.__name__}: {error}; its arguments are {names}") from None
    for name, value in model_args.items():  # They may come from a command line.
        expected_type = signature.parameters[name].annotation if name in signature.parameters else None
        if expected_type in (bool, int, float, str) and not isinstance(
            value, int | float if expected_type is float else expected_type
        ):
            raise ValueError(f"'{name}' must be {expected_type.__name__}, not {value!r}")
    return model_class(**arguments)
