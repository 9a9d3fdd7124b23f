"""Has the reference show the options that `**options` stands for, as `help` does."""

import inspect
import re

import griffe


class SpellOutOptions(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        if not any(each.callable_path.endswith(".spelled_out") for each in func.decorators):
            return
        del func.parameters["options"]
        for name, each in inspect.signature(griffe.dynamic_import(func.path)).parameters.items():
            if name not in func.parameters:
                hint = inspect.formatannotation(each.annotation)
                func.parameters.add(
                    griffe.Parameter(
                        name,
                        annotation=re.sub(r"\b(\w+\.)+", "", hint),
                        kind=griffe.ParameterKind.keyword_only,
                        default=repr(each.default),
                    )
                )
