# SPDX-License-Identifier: Apache-2.0
"""Every deployment side by side."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, DashboardLink

from hack.dashboards.deployment import UID as DEPLOYMENT_UID
from hack.dashboards.panels import Panel, Panels, board, choice, figure, graph, listing, with_rows
from hack.dashboards.queries import Queries
from hostler_api.metrics import DEPLOYMENT_LABELS, Metric, OperatorMetric

# Pods of vLLM itself export the same names, but have no deployment label.
_SELECTOR = 'namespace=~"$namespace", hostler_dev_deployment!=""'
_NAME = "{{namespace}}/{{hostler_dev_deployment}}"
_COLUMNS = {"namespace": "Namespace", "hostler_dev_deployment": "Deployment"}
_DETAILS = (
    f"/d/{DEPLOYMENT_UID}?var-namespace=${{__data.fields.Namespace}}&var-deployment=${{__data.fields.Deployment}}"
    "&${datasource:queryparam}&${__url_time_range}"
)


def fleet_view() -> Dashboard:
    whole, each = Queries(_SELECTOR), Queries(_SELECTOR, DEPLOYMENT_LABELS)
    namespaces = choice("namespace", OperatorMetric.REPLICAS.exported, "namespace")
    view = board("hostler-fleet", "Hostler / Fleet").with_variable(
        namespaces.multi(True).include_all(True).all_value(".+")
    )

    def deployments_that_are(condition: str) -> str:
        return whole.total(OperatorMetric.CONDITION, where=f'type="{condition}"')

    def state(condition: str, title: str) -> Panel:
        query = each.total(OperatorMetric.CONDITION, "reason", where=f'type="{condition}"')
        return listing(title, query, _COLUMNS | {"reason": "Reason"}, span=8).data_links(
            [DashboardLink("Open").url(_DETAILS)]
        )

    def compare(title: str, unit: str, help_text: str, query: str) -> Panel:
        return graph(title, unit, help_text, {_NAME: query})

    hits = f"({each.rate(Metric.PREFIX_HITS)} + {each.rate(Metric.EXTERNAL_HITS)})"
    rows: dict[str, Panels] = {
        "State": [
            figure("Ready deployments", "none", deployments_that_are("Ready")),
            figure("Rolling out", "none", deployments_that_are("Progressing")),
            figure("Degraded", "none", deployments_that_are("Degraded"), bad_from=1),
            figure("Ready replicas", "none", whole.total(OperatorMetric.REPLICAS, where='state="ready"')),
            figure(
                "Restarts in range", "none", whole.increase(Metric.RESTARTS, window="$__range"), bad_from=1
            ),
            figure("Output tokens a second", "short", whole.rate(Metric.GENERATION_TOKENS)),
            state("Ready", "Serving"),
            state("Progressing", "Rollouts"),
            state("Degraded", "Health"),
        ],
        "Traffic": [
            compare("Output tokens", "short", "Each second.", each.rate(Metric.GENERATION_TOKENS)),
            compare(
                "Time to first token",
                "s",
                "95th percentile.",
                each.quantile(0.95, Metric.TIME_TO_FIRST_TOKEN),
            ),
            compare(
                "Time between tokens",
                "s",
                "95th percentile.",
                each.quantile(0.95, Metric.INTER_TOKEN_LATENCY),
            ),
            compare("Queue", "none", "Sequences that wait.", each.total(Metric.WAITING)),
            compare(
                "Prefix hits",
                "percentunit",
                "Prompt tokens found on the device or in a tier.",
                each.prefix_share(hits),
            ),
            compare(
                "KV cache usage",
                "percentunit",
                "The fullest replica.",
                each.total(Metric.KV_CACHE_USAGE, how="max"),
            ),
        ],
        "Trouble": [
            compare(
                "Preemptions", "ops", "Sequences that gave up their blocks.", each.rate(Metric.PREEMPTIONS)
            ),
            compare(
                "Out of memory in a step",
                "none",
                "Each is retried with a smaller batch.",
                each.increase(Metric.OOMS),
            ),
            compare("Engine restarts", "none", "Inside the container.", each.increase(Metric.RESTARTS)),
        ],
    }
    return with_rows(view, rows)
