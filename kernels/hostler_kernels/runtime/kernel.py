# SPDX-License-Identifier: Apache-2.0
"""An operator bound to one problem: the route that serves each row count, and why the others do not."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Concatenate, Generic, NamedTuple

from torch import Tensor

from hostler_kernels.runtime.device import is_out_of_memory
from hostler_kernels.runtime.routes import Arguments, Operator, P, Result, Route
from hostler_kernels.runtime.screen import screen

REFERENCE = "reference"


class RouteRange(NamedTuple):
    """A range of row counts, and the route that serves it."""

    route: str
    min_rows: int
    max_rows: int
    batch_invariant: bool = False
    plan: str | None = None


class _WorkspaceError(Exception):
    """A route's own scratch memory did not fit, as against the screen's."""


class Kernel(Generic[P, Arguments, Result]):
    """A callable with the signature of its operator's reference, less the problem.

    It can be called once `compile_and_screen` has run. `problem` says which layout the weights must have.
    Row counts fall into buckets, which end at each power of two and at each route's limit.
    """

    def __init__(
        self,
        operator: Operator[P, Arguments, Result],
        problem: P,
        max_rows: int,
        disabled: Collection[str],
        enabled: Collection[str] = (),
    ) -> None:
        def refusal(route: Route[P]) -> str | None:
            if route.name in disabled:
                return "disabled by name"
            if base := next((name for name in route.builds_on if name in disabled), None):
                return f"disabled with {base}"
            if reason := route.contract(self.problem):
                return reason
            return "lossy, and not enabled by name" if route.lossy and route.name not in enabled else None

        self.operator = operator
        self.problem = problem
        self.max_rows = max_rows
        for route in operator.routes:
            if route.prepack and not refusal(route):
                self.problem = route.prepack(problem)
                break
        self.refusals = {route.name: reason for route in operator.routes if (reason := refusal(route))}
        self.fallbacks: dict[str, str] = {}  # the refusals of routes that their contracts admitted

        ends = [2**power for power in range(max_rows.bit_length() + 1)]
        ends += filter(None, (route.row_limit(self.problem) for route in operator.routes))
        ends += (route.min_rows - 1 for route in operator.routes if route.min_rows > 1)
        self._bucket_ends = sorted({min(end, max_rows) for end in ends})
        self._functions: list[Callable[Concatenate[P, Tensor, Arguments], Result]] = []
        self._rounds_to_fp8: list[bool] = []
        self._has_route = [route is not None for route in self._preferred_routes()]

    def __call__(self, first: Tensor, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._functions[self._bucket(first.shape[0])](self.problem, first, *args, **kwargs)

    def trials(self) -> list[tuple[Route[P], int]]:
        """The preferred route of each bucket, with a row count in it that is no multiple of a tile."""
        trials = []
        for bucket, (route, end) in enumerate(zip(self._preferred_routes(), self._bucket_ends, strict=True)):
            power = (end - 1).bit_length()
            ragged = 2**power - 2**power // 4 + (power > 2)
            if route:
                trials.append((route, ragged if self._bucket(ragged) == bucket else end))
        return trials

    def compile_and_screen(self) -> None:
        """Screens the preferred routes, and those that step in for one that fails."""
        passed: set[tuple[Route[P], int]] = set()
        while pending := [trial for trial in self.trials() if trial not in passed]:
            route, rows = pending[0]
            if fault := self._screen(route, rows):
                self.refusals[route.name] = fault
                self.fallbacks[route.name] = fault
            else:
                passed.add((route, rows))
        self._functions = [
            route.load() if route else self.operator.reference for route in self._preferred_routes()
        ]
        self._rounds_to_fp8 = [bool(route and route.rounds_to_fp8) for route in self._preferred_routes()]
        self._has_route = [route is not None for route in self._preferred_routes()]

    def has_route(self, rows: int) -> bool:
        """Whether a route serves this many rows. Until the screen has run, it asks only the contracts."""
        return self._has_route[self._bucket(rows)]

    @property
    def may_round_to_fp8(self) -> bool:
        """Whether a route that rounds its inputs to FP8 is preferred at some row count."""
        return any(route and route.rounds_to_fp8 for route in self._preferred_routes())

    def rounds_to_fp8(self, rows: int) -> bool:
        return self._rounds_to_fp8[self._bucket(rows)]

    def route_ranges(self) -> Iterator[RouteRange]:
        served = 0
        buckets = zip(self._preferred_routes(), self._bucket_ends, strict=True)
        for route, group in itertools.groupby(buckets, key=lambda bucket: bucket[0]):
            last = max(end for _, end in group)
            if route:
                plan = route.plan(self.problem) if route.plan else None
                yield RouteRange(route.name, served + 1, last, route.batch_invariant, plan)
            elif not self.operator.is_stage:
                yield RouteRange(REFERENCE, served + 1, last)
            served = last

    def captures(self, rows: int) -> bool:
        """Whether a CUDA graph can hold every call of up to this many rows."""
        return self.operator.reference_captures or all(self._preferred_routes()[: self._bucket(rows) + 1])

    def _bucket(self, rows: int) -> int:
        return bisect.bisect_left(self._bucket_ends, rows)

    def _preferred_routes(self) -> list[Route[P] | None]:
        """The first admitted route of each bucket, or None where the reference serves."""
        admitted = [route for route in self.operator.routes if route.name not in self.refusals]
        return [
            next(
                (
                    route
                    for route in admitted
                    if route.min_rows <= end <= (route.row_limit(self.problem) or end)
                ),
                None,
            )
            for end in self._bucket_ends
        ]

    def _screen(self, route: Route[P], rows: int) -> str | None:
        """Returns the reason why the route cannot serve this many rows, or None."""

        def run(*arguments: Any) -> Any:
            try:
                return route.load()(*arguments)
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise _WorkspaceError from None
                raise

        try:
            fault = screen(self.operator, run, self.problem, rows, route.compare)
        except _WorkspaceError:
            return f"ran out of workspace at {rows} rows"
        except ImportError as error:
            return f"is missing: {error}"
        except Exception as error:  # an untested device may refuse a kernel in any way
            if is_out_of_memory(error):
                raise
            fault = f"{type(error).__name__}: {str(error).strip()[-300:]}"
        return f"failed the screen: {fault}" if fault else None
