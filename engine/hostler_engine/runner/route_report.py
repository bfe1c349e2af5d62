# SPDX-License-Identifier: Apache-2.0
"""Which route serves each operator, for the report and the log."""

import logging

from hostler_api.reports import RouteReport
from hostler_kernels.kernel import REFERENCE
from hostler_kernels.library import Library

log = logging.getLogger(__name__)


def report_routes(library: Library) -> list[RouteReport]:
    reports: list[RouteReport] = []
    for kernel in library.kernels:
        order = [*(route.name for route in kernel.operator.routes), REFERENCE]
        for span in kernel.spans():
            preferred = order[: order.index(span.route)]
            report = RouteReport(
                operator=kernel.operator.name,
                route=span.route,
                min_rows=span.min_rows,
                max_rows=span.max_rows if span.max_rows < kernel.max_rows else None,
                batch_invariant=span.batch_invariant,
                refusals={name: reason for name, reason in kernel.refusals.items() if name in preferred},
            )
            if report not in reports:
                reports.append(report)
                _log(report)
    return reports


def _log(report: RouteReport) -> None:
    rows = f"{report.min_rows} to {report.max_rows}" if report.max_rows else f"{report.min_rows} and up"
    refusals = "".join(f"; not {route}: {reason}" for route, reason in report.refusals.items())
    level = logging.WARNING if "failed the screen" in refusals else logging.INFO
    log.log(level, "Route for %s, rows %s: %s%s", report.operator, rows, report.route, refusals)
