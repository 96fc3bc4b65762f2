{{/* These take a dict of the chart's root and a component, which is "coordinator" or "gateway". */}}

{{- define "quotapool.name" -}}
{{ .root.Release.Name | trunc 51 | trimSuffix "-" }}-{{ .component }}
{{- end }}

{{- define "quotapool.selector" -}}
app.kubernetes.io/name: quotapool
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "quotapool.metadata" -}}
name: {{ include "quotapool.name" . }}
labels:
  {{- include "quotapool.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* What both kinds of pod have. */}}
{{- define "quotapool.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
imagePullSecrets:
  {{- range .root.Values.image.pullSecrets }}
  - name: {{ quote . }}
  {{- end }}
nodeSelector: {{ toJson .root.Values.nodeSelector }}
tolerations: {{ toJson .root.Values.tolerations }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "quotapool.selector" . | nindent 8 }}
{{- end }}

{{/* What both kinds of container have. */}}
{{- define "quotapool.container" -}}
name: {{ .component }}
image: {{ printf "%s:%v" .root.Values.image.repository (.root.Values.image.tag | default .root.Chart.AppVersion) | quote }}
resources: {{ toJson (get .root.Values .component).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
startupProbe:
  httpGet: { path: /healthz, port: http }
  periodSeconds: 1
  failureThreshold: 60
livenessProbe:
  httpGet: { path: /healthz, port: http }
  timeoutSeconds: 5
readinessProbe:
  httpGet: { path: /readyz, port: http }
  periodSeconds: 5
  timeoutSeconds: 5
# It goes on serving until the service has stopped sending it connections.
lifecycle:
  preStop:
    sleep: { seconds: 5 }
{{- end }}

{{- define "quotapool.args" -}}
- --config=/etc/quotapool/quotapool.toml
- --log-format=json
{{- if .root.Values.allowUnauthenticated }}
- --allow-unauthenticated
- --allow-host={{ include "quotapool.name" . }}.{{ .root.Release.Namespace }}
{{- end }}
{{- range (get .root.Values .component).extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* It is mounted as a directory, since Kubernetes does not update a file that is mounted by itself. */}}
{{- define "quotapool.configVolume" -}}
name: config
configMap:
  name: {{ .root.Values.existingConfigMap | default (include "quotapool.name" (dict "root" .root "component" "config")) }}
{{- end }}

{{/* A component's disruption budget and, if it is wanted, its ServiceMonitor. */}}
{{- define "quotapool.companions" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "quotapool.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "quotapool.selector" . | nindent 6 }}
{{- $monitor := .root.Values.serviceMonitor }}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "quotapool.name" . }}
  labels: {{ toJson $monitor.labels }}
spec:
  selector:
    matchLabels:
      {{- include "quotapool.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      {{- if or $monitor.tokenSecretName (not .root.Values.allowUnauthenticated) }}
      authorization:
        credentials:
          name: {{ required "Set serviceMonitor.tokenSecretName to a Secret that holds a viewer's token." $monitor.tokenSecretName }}
          key: {{ $monitor.tokenSecretKey }}
      {{- end }}
{{- end }}
{{- end }}
