{{- /* SPDX-License-Identifier: Apache-2.0 */ -}}
{{- $defaults := merge (deepCopy .Values.defaults) (dict "helperImage" (include "hostler.image" .)) -}}
{{- if eq (include "hostler.scrape" .) "Annotations" -}}
{{- $defaults = merge $defaults (dict "pod" (dict "annotations" (include "hostler.scrapeAnnotations" 8000 | fromYaml))) -}}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "hostler.metadata" . | nindent 2 }}
data:
  defaults.yaml: {{ toYaml $defaults | quote }}
