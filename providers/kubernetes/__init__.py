"""Kubernetes: a pod for each instance."""
