apiVersion: v2
name: quotapool
description: Coordinators and gateways that share a team's model API limits
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
