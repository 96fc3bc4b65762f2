image:
  # Build it from the Dockerfile, and push it to a registry of your own.
  repository: quotapool
  # Empty for the chart's appVersion.
  tag: ""
  # The names of Secrets.
  pullSecrets: []

# The text of quotapool.toml. Pass it with --set-file config=quotapool.toml. A change needs no restart.
config: ""
# In place of that, the name of a ConfigMap that has the key quotapool.toml.
existingConfigMap: ""
# Serves any pod that can reach the services, though the config declares no callers.
allowUnauthenticated: false

redis:
  # The Secret that holds the URL for --redis, and its key there.
  secretName: ""
  secretKey: url

coordinator:
  replicas: 2
  extraArgs: []
  resources:
    requests: { cpu: 100m, memory: 128Mi }

gateway:
  enabled: true
  replicas: 2
  # The base URL for models that no [upstreams] table names.
  upstream: ""
  # A Secret with provider keys. Each is a file under /etc/quotapool-keys, for key_file to name.
  keysSecretName: ""
  # How long a stopping gateway lets model calls finish. The pod's grace period follows from it.
  drainSeconds: 600
  extraArgs: []
  resources:
    requests: { cpu: 100m, memory: 256Mi }

serviceMonitor:
  enabled: false
  labels: {}
  # The Secret that holds a viewer's token, and its key there. It is needed unless allowUnauthenticated is set.
  tokenSecretName: ""
  tokenSecretKey: token

podAnnotations: {}
nodeSelector: {}
tolerations: []
