{{/* SPDX-License-Identifier: Apache-2.0 */}}

{{- define "hostler.name" -}}
{{- contains "hostler" .Release.Name | ternary .Release.Name (printf "%s-hostler" .Release.Name) -}}
{{- end }}

{{- define "hostler.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{- end }}

{{- define "hostler.selector" -}}
app.kubernetes.io/name: hostler-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hostler.labels" -}}
{{ include "hostler.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "hostler.metadata" -}}
name: {{ include "hostler.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "hostler.labels" . | nindent 2 }}
{{- end }}
