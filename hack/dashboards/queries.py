# SPDX-License-Identifier: Apache-2.0
"""PromQL over one selection of deployments."""

from dataclasses import dataclass

from hostler_api.metrics import Described, Metric


@dataclass(frozen=True)
class Queries:
    """Each query is added up over all labels but `by` and its own `also`."""

    selector: str
    by: tuple[str, ...] = ()

    def series(self, metric: Described, where: str = "", suffix: str = "") -> str:
        return f"{metric.exported}{suffix}{{{', '.join(filter(None, [self.selector, where]))}}}"

    def total(self, metric: Described, *also: str, where: str = "", how: str = "sum") -> str:
        return self._over(how, self.series(metric, where), also)

    def rate(self, metric: Described, *also: str, where: str = "", suffix: str = "") -> str:
        return self._over("sum", f"rate({self.series(metric, where, suffix)}[$__rate_interval])", also)

    def increase(self, metric: Described, *also: str, window: str = "$__rate_interval") -> str:
        return self._over("sum", f"increase({self.series(metric)}[{window}])", also)

    def quantile(self, share: float, metric: Metric) -> str:
        return f"histogram_quantile({share}, {self.rate(metric, 'le', suffix='_bucket')})"

    def prefix_share(self, hits: str) -> str:
        return f"{hits} / ignoring (tier) group_left () {self.rate(Metric.PREFIX_QUERIES)}"

    def _over(self, how: str, expression: str, also: tuple[str, ...]) -> str:
        labels = ", ".join([*self.by, *also])
        return f"{how} by ({labels}) ({expression})" if labels else f"{how}({expression})"
