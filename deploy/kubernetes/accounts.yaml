# Both need access to the store. KubeRay also binds the autoscaler's Role to the head's account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cl-runtime-head
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cl-runtime-worker
