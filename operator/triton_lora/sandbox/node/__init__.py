"""STAND-IN for a kubelet: it runs each container of a pod as a local process."""
