"""The public API of aioflow, or of a release of it, as one line for each name."""

import enum
import importlib
import inspect


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{inspect.Signature(bare)}{' async' * inspect.iscoroutinefunction(function)}"


def described(path, thing):
    return path + signature(thing) if callable(thing) else path


def public_names(thing):
    return sorted(name for name in set(dir(thing)) - set(dir(tuple)) if not name.startswith("_"))


def objects_and_their_twins(package):
    """Return one thread-safe object of each class, each with its blocking twin."""
    topic, group = package.Topic(thread_safe=True), package.BroadcastGroup(1, thread_safe=True)
    objects = [
        package.FIFOQueue(thread_safe=True),
        package.Barrier([int], thread_safe=True),
        package.StagingMap(thread_safe=True),
        group,
        topic,
        topic.subscribe(),
    ]
    return [(each, each.blocking) for each in objects]


def _instances(package):
    """Some classes have had methods that only their instances show."""
    twins = [twin for _, twin in objects_and_their_twins(package)]
    with package.BroadcastGroup(1, thread_safe=True).blocking.member(0) as member:
        return [*twins, member]


def _names(package):
    parts = [importlib.import_module(f"{package.__name__}.{n}") for n in ("abc", "metrics")]
    testing = importlib.import_module(f"{package.__name__}.testing")
    for module in (package, *parts, testing):
        prefix = "aioflow" + module.__name__.removeprefix(package.__name__)
        for name in module.__all__:
            thing, path = getattr(module, name), f"{prefix}.{name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                yield f"{path} < {', '.join(base.__name__ for base in thing.__bases__)}"
                continue
            if isinstance(thing, enum.EnumType):  # its signature is Python's own
                yield path
                continue
            yield path if prefix == "aioflow.abc" else described(path, thing)
            if inspect.isclass(thing) and module is not testing:
                for member in public_names(thing):
                    yield described(f"{path}.{member}", getattr(thing, member))


def _methods_of_instances(package):
    for instance in _instances(package):
        for name in public_names(instance):
            if not hasattr(type(instance), name):
                path = f"aioflow.{type(instance).__name__}.{name}"
                yield described(path, getattr(instance, name))


def public_api(package):
    return sorted({*_names(package), *_methods_of_instances(package)})
