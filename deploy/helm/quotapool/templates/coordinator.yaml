{{- $this := dict "root" . "component" "coordinator" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "quotapool.metadata" $this | nindent 2 }}
spec:
  replicas: {{ .Values.coordinator.replicas }}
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
      # Longer than --drain, which a coordinator uses only while Redis lacks its commits.
      terminationGracePeriodSeconds: 630
      containers:
        - {{- include "quotapool.container" $this | nindent 10 }}
          args:
            - serve
            - --grpc=0.0.0.0:7411
            - --http=0.0.0.0:7412
            {{- include "quotapool.args" $this | nindent 12 }}
          env:
            - name: QUOTAPOOL_REDIS
              valueFrom:
                secretKeyRef:
                  name: {{ required "Set redis.secretName to a Secret that holds the URL of Redis. Without it, each coordinator would grant the whole limit." .Values.redis.secretName }}
                  key: {{ .Values.redis.secretKey }}
          ports:
            - { name: grpc, containerPort: 7411 }
            - { name: http, containerPort: 7412 }
          volumeMounts:
            - { name: config, mountPath: /etc/quotapool, readOnly: true }
      volumes:
        - {{- include "quotapool.configVolume" $this | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "quotapool.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "quotapool.selector" $this | nindent 4 }}
  ports:
    - { name: grpc, port: 7411, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 7412, targetPort: http }
---
{{ include "quotapool.companions" $this }}
