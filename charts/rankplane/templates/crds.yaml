{{- /* Templates, because Helm never upgrades a chart's crds folder. They are kept on uninstall, with every service. */}}
{{- if .Values.crds.install }}
{{- range $plural := list "experimentplans" "modelbundles" "rankservices" }}
{{- $path := printf "definitions/%s.yaml" $plural }}
{{- $text := $.Files.Get $path | required (printf "The chart lacks %s. Get a whole copy of it." $path) }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
---
{{ merge (fromYaml $text) (dict "metadata" (dict "annotations" $keep)) | toYaml }}
{{- end }}
{{- end }}
