{{- /* SPDX-License-Identifier: Apache-2.0 */ -}}
{{- if eq (include "hostler.scrape" .) "PodMonitor" }}
{{- $namespaces := empty .Values.namespaces | ternary (dict "any" true) (dict "matchNames" .Values.namespaces) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "hostler.name" . }}-engines
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "hostler.monitoringLabels" . }}
spec:
  namespaceSelector: {{ toJson $namespaces }}
  selector:
    matchLabels: {app.kubernetes.io/name: hostler-engine}
  podTargetLabels: [hostler.dev/deployment, hostler.dev/revision]
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.monitoring.interval }}
      relabelings: # Marks the pods that only the gates reach.
        - sourceLabels: [__meta_kubernetes_pod_label_hostler_dev_serving]
          regex: ^$
          targetLabel: hostler_dev_serving
          replacement: "false"
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "hostler.name" . }}-gateways
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "hostler.monitoringLabels" . }}
spec:
  namespaceSelector: {{ toJson $namespaces }}
  selector:
    matchLabels: {app.kubernetes.io/name: hostler-gateway}
  podTargetLabels: [hostler.dev/gateway]
  podMetricsEndpoints:
    - port: admin
      interval: {{ .Values.monitoring.interval }}
      relabelings: # The path holds the gateway's token, without which it shows no usage.
        - sourceLabels: [__meta_kubernetes_pod_annotation_hostler_dev_metrics_path]
          targetLabel: __metrics_path__
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "hostler.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "hostler.monitoringLabels" . }}
spec:
  selector:
    matchLabels: {{- include "hostler.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # Its series carry their deployment's namespace, which must not give way to the operator's own.
    - {port: metrics, interval: {{ .Values.monitoring.interval }}, honorLabels: true}
{{- end }}
