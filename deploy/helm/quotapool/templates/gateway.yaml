{{- if .Values.gateway.enabled }}
{{- $this := dict "root" . "component" "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "quotapool.metadata" $this | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels:
      {{- include "quotapool.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "quotapool.selector" $this | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "quotapool.pod" $this | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.gateway.drainSeconds 30 }}
      containers:
        - {{- include "quotapool.container" $this | nindent 10 }}
          args:
            - gateway
            - --listen=0.0.0.0:7413
            - --coordinator=http://{{ include "quotapool.name" (dict "root" . "component" "coordinator") }}:7411
            - --drain={{ int .Values.gateway.drainSeconds }}s
            {{- with .Values.gateway.upstream }}
            - {{ printf "--upstream=%s" . | quote }}
            {{- end }}
            {{- include "quotapool.args" $this | nindent 12 }}
          ports:
            - { name: http, containerPort: 7413 }
          volumeMounts:
            - { name: config, mountPath: /etc/quotapool, readOnly: true }
            {{- if .Values.gateway.keysSecretName }}
            - { name: keys, mountPath: /etc/quotapool-keys, readOnly: true }
            {{- end }}
      volumes:
        - {{- include "quotapool.configVolume" $this | nindent 10 }}
        {{- with .Values.gateway.keysSecretName }}
        - name: keys
          secret:
            secretName: {{ . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "quotapool.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "quotapool.selector" $this | nindent 4 }}
  ports:
    - { name: http, port: 7413, targetPort: http }
---
{{ include "quotapool.companions" $this }}
{{- end }}
