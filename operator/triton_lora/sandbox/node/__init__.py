"""STAND-IN for a kubelet: it runs each pod's one container as a local process."""
