{{/* SPDX-License-Identifier: Apache-2.0 */}}

{{/* PodMonitor, Annotations or None. */}}
{{- define "hostler.scrape" -}}
{{- if eq .Values.monitoring.scrape "Auto" -}}
{{- .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" | ternary "PodMonitor" "Annotations" -}}
{{- else -}}
{{- .Values.monitoring.scrape -}}
{{- end -}}
{{- end }}

{{/* Takes the port. */}}
{{- define "hostler.scrapeAnnotations" -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ quote . }}
{{- end }}

{{- define "hostler.monitoringLabels" -}}
{{- merge (include "hostler.labels" . | fromYaml) .Values.monitoring.labels | toJson -}}
{{- end }}
