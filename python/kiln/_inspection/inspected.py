"""The function that explain or verify was given, in its eager and its compiled form."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kiln._base import stats
from kiln._base.journal import Journal
from kiln._compile import api
from kiln._private import eager


class Inspected:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._given, self._making = function, api.making_of(function)
        traced = None if self._making else eager.behind_dynamo(function)
        if self._making and options:
            raise TypeError("the function is compiled already, so it takes no options")
        self._is_traced = traced is not None
        self.original = self._making.original if self._making else (traced or function)
        if not callable(self.original):
            raise TypeError(f"Kiln takes a function or a module, not {type(function).__name__}")
        self._recipe = self._making.recipe if self._making else api.recipe_of(**options)

    def compiled(self) -> tuple[Callable[..., Any], Journal]:
        return (self._given, self._making.journal) if self._making else self.compiled_afresh()

    def compiled_afresh(self) -> tuple[Callable[..., Any], Journal]:
        if self._is_traced:
            journal = Journal()
            return self._through_dynamo(journal), journal
        # A method such as `generate` stays in Python, and calls the compiled forward.
        owner = getattr(self._given, "__self__", None)
        if self._making and isinstance(owner, torch.nn.Module) and api.making_of(owner):
            compiled = getattr(self._recipe.apply(owner), self._given.__name__)
        else:
            compiled = self._recipe.apply(self.original)
        making = api.making_of(compiled)
        assert making is not None
        return compiled, making.journal

    def _through_dynamo(self, journal: Journal) -> Callable[..., Any]:
        from kiln._backend import Backend

        recipe = self._recipe
        return torch.compile(
            self.original,
            backend=Backend(recipe.native or stats.compiler, journal=journal),
            fullgraph=recipe.fullgraph,
            dynamic=recipe.dynamic,
            options=vars(recipe.options),
        )
