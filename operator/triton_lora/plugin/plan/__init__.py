"""What applying some manifests would set off. It changes nothing."""
