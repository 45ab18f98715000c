# What any daemon needs, inside the cluster or not. See docs/kubernetes.md.
# Whoever can create pods in a namespace can read its secrets, so jobs get one of their own.
apiVersion: v1
kind: Namespace
metadata:
  name: spot-jobs
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: v1
kind: Namespace
metadata:
  name: spot-supervisor
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: spot-supervisor, namespace: spot-supervisor}
---
# The jobs' identity. It has no role here; link it to the bucket in your cloud.
apiVersion: v1
kind: ServiceAccount
metadata: {name: spot-worker, namespace: spot-jobs}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: spot-supervisor, namespace: spot-jobs}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, delete]}
  # Each holds one pod's boot script, and the cluster deletes it with that pod.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: spot-supervisor, namespace: spot-jobs}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: spot-supervisor}
subjects:
  - {kind: ServiceAccount, name: spot-supervisor, namespace: spot-supervisor}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: spot-preemptible}
description: Gives way to ordinary pods, and displaces none.
# Cluster Autoscaler adds no node for a pod whose priority is below -10.
value: -5
preemptionPolicy: Never
