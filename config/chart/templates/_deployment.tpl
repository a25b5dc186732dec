{{/* Lays the values over a Deployment, in place. It takes a list: the Deployment, its own values and all values. */}}
{{- define "capkv.customize" }}
{{- $deployment := index . 0 }}
{{- $own := index . 1 }}
{{- $values := index . 2 }}
{{- $pod := $deployment.spec.template.spec }}
{{- $container := first $pod.containers }}

{{- $_ := set $deployment.spec "replicas" (int $own.replicas) }}
{{- range $field, $value := pick $own "nodeSelector" "tolerations" "affinity" "imagePullSecrets" }}
  {{- $_ := set $pod $field $value }}
{{- end }}
{{- $_ := set $container "args" (concat $container.args $own.extraArgs) }}
{{- $_ := set $container "resources" (default $container.resources $own.resources) }}

{{- $image := default $container.image $values.image }}
{{- with $values.imageRepository }}
  {{- $image = printf "%s/%s" (trimSuffix "/" .) (base $image) }}
{{- end }}
{{- $_ := set $container "image" $image }}
{{- $settings := dict "CAPKV_CSI_IMAGE" $values.csiImage "CAPKV_IMAGE_REPOSITORY" $values.imageRepository }}
{{- range $variable := $container.env }}
  {{- with get $settings $variable.name }}
    {{- $_ := set $variable "value" . }}
  {{- end }}
{{- end }}
{{- end }}
