# SPDX-License-Identifier: Apache-2.0
"""An operator bound to one problem: the route that serves each row count, and why the others do not."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, Generic, NamedTuple

from hostler_kernels.device import is_out_of_memory
from hostler_kernels.routes import Implementation, Operator, P, Route
from hostler_kernels.screen import screen

REFERENCE = "reference"


class Span(NamedTuple):
    route: str
    min_rows: int
    max_rows: int
    batch_invariant: bool = False


def _octave(rows: int) -> int:
    return (rows - 1).bit_length()


class Kernel(Generic[P]):
    """Callable once `settle` has run."""

    def __init__(self, operator: Operator[P], problem: P, max_rows: int, disabled: Collection[str]) -> None:
        self.operator = operator
        self.problem = problem
        self.max_rows = max_rows
        self.refusals: dict[str, str] = {}
        self._functions: list[Implementation] = []
        for route in operator.routes:
            if reason := "disabled by name" if route.name in disabled else route.contract(problem):
                self.refusals[route.name] = reason

    def __call__(self, *arguments: Any) -> Any:
        return self._functions[_octave(arguments[0].shape[0])](self.problem, *arguments)

    def trials(self) -> list[tuple[Route[P], int]]:
        """The preferred route of each octave, with a row count there that is no multiple of a tile."""
        return [
            (route, min(self.max_rows, 2**octave - 2**octave // 4 + (octave > 2)))
            for octave, route in enumerate(self._choices())
            if route
        ]

    def settle(self) -> None:
        """Screens the preferred routes, and those that step in for one that fails."""
        passed: set[tuple[Route[P], int]] = set()
        while pending := [trial for trial in self.trials() if trial not in passed]:
            route, rows = pending[0]
            if fault := self._screen(route, rows):
                self.refusals[route.name] = f"failed the screen: {fault}"
            else:
                passed.add((route, rows))
        self._functions = [route.load() if route else self.operator.reference for route in self._choices()]

    def spans(self) -> Iterator[Span]:
        served = 0
        for route, group in itertools.groupby(enumerate(self._choices()), key=lambda pair: pair[1]):
            last = min(self.max_rows, 2 ** list(group)[-1][0])
            yield Span(
                route.name if route else REFERENCE, served + 1, last, bool(route and route.batch_invariant)
            )
            served = last

    def captures(self, rows: int) -> bool:
        return self.operator.reference_captures or all(self._choices()[: _octave(rows) + 1])

    def _choices(self) -> list[Route[P] | None]:
        admitted = [route for route in self.operator.routes if route.name not in self.refusals]
        return [
            next((route for route in admitted if route.max_rows is None or 2**octave <= route.max_rows), None)
            for octave in range(_octave(self.max_rows) + 1)
        ]

    def _screen(self, route: Route[P], rows: int) -> str | None:
        try:
            return screen(self.operator, route.load(), self.problem, rows)
        except Exception as error:  # a device we never ran may refuse a kernel in any way
            if is_out_of_memory(error):
                raise
            return f"{type(error).__name__}: {str(error).strip()[-300:]}"
