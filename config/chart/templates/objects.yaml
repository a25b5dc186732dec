{{- /* The chart installs the release's own manifests, so that it cannot differ from the other ways to install. */}}
{{- if ne .Release.Namespace "capk-system" }}
  {{- fail "Install capkv with --namespace capk-system." }}
{{- end }}
{{- $files := list "capkv.yaml" }}
{{- if .Values.liveResize }}{{ $files = append $files "capkv-live-resize.yaml" }}{{ end }}
{{- if .Values.monitoring }}{{ $files = append $files "capkv-monitoring.yaml" }}{{ end }}

{{- range $file := $files }}
{{- range $document := splitList "\n---\n" ($.Files.Get $file) }}
{{- $object := fromYaml $document }}
{{- $name := $object.metadata.name }}

{{- if eq $object.kind "Deployment" }}
  {{- $own := ternary $.Values.fleet $.Values.provider (eq $name "capk-fleet") }}
  {{- include "capkv.customize" (list $object $own $.Values) }}
{{- end }}

{{- /* Clusters outlive an uninstall. Deleting a CRD would delete them, and their add-ons need the rest. */}}
{{- if or (has $object.kind (list "CustomResourceDefinition" "PriorityClass")) (hasPrefix "capk-addon-" $name) }}
  {{- $_ := merge $object.metadata (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{- end }}

{{- if ne $object.kind "Namespace" }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
