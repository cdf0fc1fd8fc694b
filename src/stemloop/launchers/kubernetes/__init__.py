"""Jobs on Kubeflow Trainer and KubeRay, and model servers as Kubernetes Deployments."""
