{{- /* SPDX-License-Identifier: Apache-2.0 */ -}}
{{- /* A template, since Helm never upgrades what stands in a chart's crds/ folder. */ -}}
{{- if .Values.crd.install }}
{{- $crd := .Files.Get "files/inferencedeployments.yaml" | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- toYaml $crd }}
{{- end }}
