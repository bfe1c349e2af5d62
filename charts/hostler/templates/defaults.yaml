{{- /* SPDX-License-Identifier: Apache-2.0 */ -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "hostler.metadata" . | nindent 2 }}
data:
  defaults.yaml: {{ toYaml .Values.defaults | quote }}
