{{- /* SPDX-License-Identifier: Apache-2.0 */ -}}
{{- $settings := .Values.monitoring.alerts }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- $unknown := $settings.disable }}
{{- range $group.rules }}
{{- $unknown = without $unknown .alert }}
{{- if not (has .alert $settings.disable) }}
{{- $_ := set .annotations "runbook_url" (replace "docs/troubleshooting.md" $settings.runbookUrl .annotations.runbook_url) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- if $unknown }}
{{- fail (printf "monitoring.alerts.disable: there is no alert %s. docs/monitoring.md lists them." (first $unknown)) }}
{{- end }}
{{- if and $settings.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "hostler.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "hostler.monitoringLabels" . }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
