{{- /* SPDX-License-Identifier: Apache-2.0 */ -}}
{{- $settings := .Values.monitoring.dashboards }}
{{- if $settings.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "hostler.name" . }}-dashboards
  namespace: {{ $settings.namespace | default .Release.Namespace | quote }}
  labels: {{ merge (include "hostler.labels" . | fromYaml) $settings.labels | toJson }}
  annotations: {{ toJson $settings.annotations }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  hostler-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
  {{- end }}
{{- end }}
