{{- if .Values.monitoring.dashboard.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "monitoring/panels.yaml" | fromYamlArray }}
  {{- $targets := list }}
  {{- range $legend, $query := $panel.queries }}
    {{- $expr := $query | replace "MINE" `namespace="$namespace", service="$service"` | replace "RANGE" "$__rate_interval" }}
    {{- $targets = append $targets (dict "refId" (printf "Q%d" (len $targets)) "expr" $expr "legendFormat" $legend) }}
  {{- end }}
  {{- $place := dict "x" (mul (mod $index 3) 8) "y" (mul (div $index 3) 8) "w" 8 "h" 8 }}
  {{- $fields := dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list }}
  {{- $panels = append $panels (dict "id" (add1 $index) "type" "timeseries" "title" $panel.title "datasource" $source "gridPos" $place "fieldConfig" $fields "targets" $targets) }}
{{- end }}
{{- $variables := list
  (dict "name" "source" "type" "datasource" "query" "prometheus")
  (dict "name" "namespace" "type" "query" "datasource" $source "refresh" 2 "query" "label_values(rankplane_operator_service_serving, namespace)")
  (dict "name" "service" "type" "query" "datasource" $source "refresh" 2 "query" `label_values(rankplane_operator_service_serving{namespace="$namespace"}, service)`)
}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (dict) .Values.monitoring.labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  rankplane.json: |
    {{- dict "uid" "rankplane" "title" "Rankplane" "schemaVersion" 39 "refresh" "30s" "time" (dict "from" "now-3h" "to" "now") "templating" (dict "list" $variables) "panels" $panels | toPrettyJson | nindent 4 }}
{{- end }}
