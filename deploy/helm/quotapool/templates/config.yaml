{{- if not .Values.existingConfigMap }}
{{- if not (or .Values.allowUnauthenticated (contains "token_sha256" .Values.config)) }}
{{- fail "The config declares no callers. Add one with `quotapool token NAME`, or set allowUnauthenticated=true." }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "quotapool.metadata" (dict "root" . "component" "config") | nindent 2 }}
data:
  quotapool.toml: {{ toJson .Values.config }}
{{- end }}
