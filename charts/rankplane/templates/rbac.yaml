{{- $name := include "rankplane.name" . }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rankplane.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rankplane.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rankplane.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects: {{ toJson $subjects }}
---
# `rankplane status` reads the Lease, to warn when nobody is updating the statuses.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-heartbeat
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rankplane.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-heartbeat
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rankplane.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-heartbeat}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}]
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := dict "name" (printf "%s-%s" $.Release.Namespace $name) "labels" (include "rankplane.labels" $ | fromYaml) }}
{{- with $namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  # The operator never edits a spec.
  - {apiGroups: [rankplane.dev], resources: [rankservices, modelbundles, experimentplans], verbs: [list, watch]}
  - apiGroups: [rankplane.dev]
    resources: [rankservices/status, modelbundles/status, experimentplans/status]
    verbs: [patch]
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  # Each service's admin token.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create]}
  # Each service's record and boot file.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, update]}
  {{- range $group, $resource := dict "" "services" "apps" "deployments" "autoscaling" "horizontalpodautoscalers" "networking.k8s.io" "networkpolicies" "policy" "poddisruptionbudgets" }}
  - {apiGroups: [{{ quote $group }}], resources: [{{ $resource }}], verbs: [get, list, watch, create, patch, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects: {{ toJson $subjects }}
{{- end }}
